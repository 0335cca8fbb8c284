import argparse
import signal
import sys
from functools import partial

from . import __doc__ as description
from .run import soak

_PLANTED = {
    "unprotected": "take the protection off the views",
    "shared-scope": "let all callers share their keys",
    "lost-commits": "acknowledge some commits without making them",
    "dropped-calls": "have the worker delete some calls without running them",
    "no-holds": "have the supervisor renew no record of a slow call",
    "no-time-limit": "have the supervisor kill no call",
    "unreported-deaths": "have the supervisor say nothing of a child that died",
}


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=description)
    parser.add_argument("--operations", type=int, default=100_000, help="at least 200")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seconds", type=int, default=3600, help="stop and fail after this long")
    planted = parser.add_argument_group("to see the audit fail").add_mutually_exclusive_group()
    for name, effect in _PLANTED.items():
        planted.add_argument(
            f"--{name}", dest="planted", action="store_const", const=name, default="", help=effect
        )
    options = parser.parse_args()
    if options.operations < 200:
        parser.error("--operations must be at least 200, so that every stage has some")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers end too.
    happened, broken = soak(**vars(options), say=partial(print, flush=True))
    for counts in (happened, broken):
        print("", *(f"{count:>8}  {name}" for name, count in counts.items()), sep="\n")
    print("FAILED" if any(broken.values()) else "The ledger is sound.")
    return any(broken.values())


if __name__ == "__main__":
    sys.exit(main())
