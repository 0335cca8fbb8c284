"""Retrying clients against the example ledger, while its workers and its database are killed."""

import argparse
import os
import random
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.faults.audit import violations
from tests.faults.ledger import Ledger
from tests.faults.load import Load


def kill_a_worker(server, dice):
    master = server.process.pid
    if workers := Path(f"/proc/{master}/task/{master}/children").read_text().split():
        with suppress(ProcessLookupError):
            os.kill(int(dice.choice(workers)), signal.SIGKILL)
            return 1
    return 0


def expire_finished_payouts(ledger, keys):
    """Gives the purge work. No client will send these keys again."""
    ledger.postgres.query(
        "UPDATE django_idempotency_record SET expires_at = now() "
        "WHERE expires_at IS NOT NULL AND key = ANY(%s)",
        [keys],
    )


def soak(operations, *, protected=True, seed=0, seconds=900):
    dice, kills, restarts, expired, start = random.Random(seed), 0, 0, 0, time.monotonic()
    with Ledger() as ledger:
        ledger.open()
        server = ledger.serve("--workers=4", FAULT_UNPROTECTED="" if protected else "1")
        with (
            ledger.housekeeping() as log,
            Load([server], operations, seed=seed, seconds=seconds) as load,
        ):
            while not load.reach(1, seconds=dice.uniform(0.05, 0.8)):
                kills += kill_a_worker(server, dice)
                finished = load.finished_keys[expired:]
                expire_finished_payouts(ledger, finished)
                expired += len(finished)
                if not restarts and expired > operations / 3:
                    ledger.postgres.stop()
                    ledger.postgres.start()
                    restarts += 1
        housekeeping = log.read_text()
        happened = {
            "operations": operations,
            "seconds": round(time.monotonic() - start),
            "workers killed": kills,
            "database restarts": restarts,
            "payouts released": len(re.findall(r"  released$", housekeeping, re.M)),
            "payouts completed": len(re.findall(r"  completed$", housekeeping, re.M)),
            "records purged": sum(map(int, re.findall(r"Deleted (\d+)", housekeeping))),
            **{f"answered {answer}": count for answer, count in sorted(load.attempts.items())},
        }
        return happened, violations(ledger, load.answers)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unprotected", action="store_true", help="to see the audit fail")
    options = parser.parse_args()
    happened, broken = soak(
        options.operations, protected=not options.unprotected, seed=options.seed
    )
    for name, count in {**happened, **broken}.items():
        print(f"{count:>8}  {name.replace('answered 0', 'not answered')}")
    print("FAILED" if any(broken.values()) else "The ledger is sound.")
    return any(broken.values())


if __name__ == "__main__":
    sys.exit(main())
