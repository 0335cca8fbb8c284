"""`idempotency_worker` on the tests' own database, in a process that is forked from the test."""

import logging
import multiprocessing
import os
from contextlib import nullcontext, suppress

import psutil
from django.core.management import call_command

from django_idempotency.models import QueuedCall
from tests.support.concurrency import PATIENCE, start_process
from tests.support.servers import wait_until

from .functions import folder, lines, started


class Worker:
    def __init__(self, *arguments, start_method="fork", around=nullcontext):
        self._arguments = arguments
        self._start_method = start_method
        self._around = around
        self._seen = set()

    def __enter__(self):
        self.process = start_process(self._run)
        return self

    def _run(self):
        os.environ["SERVING_TESTS"] = "1"  # A spawned child reads the settings anew.
        multiprocessing.set_start_method(self._start_method, force=True)
        logging.getLogger().addHandler(logging.FileHandler(folder() / "log"))
        with open(folder() / "log", "a") as log, self._around():
            call_command("idempotency_worker", *self._arguments, stderr=log)

    def children(self):
        """Also those that it had at an earlier look, and that have outlived it."""
        with suppress(psutil.NoSuchProcess):
            if self.process.exitcode is None:
                self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return [child for child in self._seen if is_alive(child.pid)]

    def stop(self):
        self.children()
        self.process.terminate()
        self.wait_for_exit()

    def wait_for_exit(self):
        wait_until(lambda: self.process.exitcode is not None, "the worker to exit")
        assert self.process.exitcode == 0

    def __exit__(self, *exc_info):
        children = self.children()
        self.process.kill()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.join(PATIENCE)
        wait_until(lambda: not self.children(), "the worker's children to end")
        print(*lines("log"), sep="\n")  # pytest shows it if the test fails.


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_log(words):
    wait_until(lambda: words in "\n".join(lines("log")), f"{words!r} in the log")


def wait_for_start(*keys):
    wait_until(lambda: set(keys) <= set(started()), f"{keys} to start", seconds=20)


def wait_until_left(*keys):
    def are_left():
        return sorted(QueuedCall.objects.values_list("key", flat=True)) == sorted(keys)

    wait_until(are_left, f"only {keys} to be left", seconds=20)


def failed_call():
    failed = QueuedCall.objects.exclude(failure="").filter(report_by=None)
    return wait_until(failed.first, "a call to fail", seconds=20)
