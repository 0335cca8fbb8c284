"""Some of the queued calls are slow, hang or die, and each notes what the supervisor did then."""

import os
import random
import signal
import time
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

TIME_LIMIT = timedelta(seconds=4)
_SLOW_SECONDS = 2
# Even a child whose supervisor is gone has ended itself by then.
_FAR_TOO_LONG_SECONDS = 12
_BUGS = {
    "no-holds": ["_engine.watching.HeldRecord.keep_running"],
    "no-time-limit": ["_worker.children.RunnerProcess.set_limits", "_worker.runner.die_after"],
    "unreported-deaths": ["_worker.runner.account_for"],
}


def arrange():
    from django.conf import settings

    from django_idempotency._calls import running
    from example_project.ledger import provider

    for target in _BUGS.get(settings.PLANTED, []):
        mock.patch(f"django_idempotency.{target}", lambda *arguments: None).start()
    if settings.PLANTED == "dropped-calls":
        running.run = partial(_dropping, running.run, running.Outcome(is_done=True))
    by_bug = {"no-holds": _be_slow, "no-time-limit": _hang, "unreported-deaths": _die}
    if settings.PLANTED in by_bug:
        # A short run makes some twenty transfers, and needs several of the mishap that shows it.
        chance, mishaps = 0.5, [by_bug[settings.PLANTED]]
    else:
        chance, mishaps = 0.01, list(by_bug.values())
    provider.transfer = partial(_with_mishaps, provider.transfer, chance, mishaps)


def _dropping(run, done, *arguments):
    return done if random.random() < 0.5 else run(*arguments)


def _with_mishaps(transfer, chance, mishaps, **details):
    if random.random() < chance:
        random.choice(mishaps)()
    return transfer(**details)


def _note(what):
    with open(Path(os.environ["EXAMPLE_DATA_DIR"], "mishaps"), "a") as file:
        file.write(f"{what}\n")


def _be_slow():
    from django_idempotency import current
    from django_idempotency.models import Record

    time.sleep(_SLOW_SECONDS)
    is_held = Record.objects.running().filter(command_id=current().command_id).exists()
    _note("slow calls held" if is_held else "slow calls not held")


def _hang():
    _note("calls that hung")
    time.sleep(_FAR_TOO_LONG_SECONDS)
    _note("calls that outlived their time limit")


def _die():
    _note("calls that died")
    os.kill(os.getpid(), signal.SIGKILL)


def tally(folder):
    noted = folder / "mishaps"
    counts = Counter(noted.read_text().splitlines() if noted.exists() else [])
    log = (folder / "queue_workers").read_text()
    counts["deaths reported"] = log.count("failed: its process was killed by SIGKILL")
    counts["time limits reported"] = log.count("killed at its time_limit")
    return counts


def violations(counts):
    """Supervisors are killed and frozen too, so they cannot hold, or report, every call."""
    return {
        "calls that outlived their time limit": counts["calls that outlived their time limit"],
        "slow calls not held, beyond half": max(
            counts["slow calls not held"] - counts["slow calls held"] - 2, 0
        ),
        "deaths not reported, beyond half": max(
            counts["calls that died"] - 2 * counts["deaths reported"] - 2, 0
        ),
    }
