"""Keeps two `idempotency_worker` processes running, until its standard input closes.

Their waits are cut from minutes to seconds, so that a kill holds no test up.
"""

import gc
import multiprocessing
import os
import select
import sys
from dataclasses import replace
from datetime import timedelta
from functools import partial

import django
from django.conf import settings
from django.core.management import call_command

from . import mishaps

_WORKERS = 2


def _shorten_waits():
    from django_idempotency._calls import registry, schedule, taking
    from example_project.ledger import checkout

    registry.import_functions()
    for by_module in registry.registry.values():
        for module, function in by_module.items():
            rules = replace(function.rules, abandon_after=settings.ABANDON_AFTER)
            limits = function.limits._replace(time_limit=mishaps.TIME_LIMIT)
            by_module[module] = replace(function, rules=rules, limits=limits)
    taking._SUPERVISORS_HOLD = timedelta(seconds=4)
    schedule._FIRST_PAUSE, schedule._LONGEST_PAUSE = timedelta(seconds=0.5), timedelta(seconds=2)
    checkout.TIME_TO_CONFIRM = timedelta(seconds=1)


def _signed(new_attempt):
    """Whoever settles a mail learns from the request id which worker has to be dead."""
    attempt = new_attempt()
    attempt.request_id = f"{os.getpid()}.{attempt.request_id}"
    return attempt


def supervise():
    django.setup()
    from django_idempotency._calls import running

    _shorten_waits()
    running._new_attempt = partial(_signed, running._new_attempt)
    mishaps.arrange()
    gc.freeze()
    gc.set_threshold(50_000)
    fork = multiprocessing.get_context("fork")
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        if len(fork.active_children()) < _WORKERS:
            # As daemons, they get SIGTERM when this process ends.
            command = ["idempotency_worker", "--processes=2"]
            fork.Process(target=call_command, args=command, daemon=True).start()


if __name__ == "__main__":
    supervise()
