"""Compares generated stacks, unprotected and protected, on DATABASE_URL's server or on SQLite."""

import argparse
import gc
import logging
import os
import sys
import time

import django
from django.db import connections
from django.test.utils import setup_databases, setup_test_environment, teardown_databases

from .stacks import ENDINGS, MODES, PLACEMENTS, Stack


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.transparent", description=__doc__)
    parser.add_argument("--stacks", type=int, default=2000, help="default: 2000")
    parser.add_argument("--seed", type=int, default=0, help="of the first stack")
    one = parser.add_argument_group("to replay one stack")
    one.add_argument("--adapter", choices=PLACEMENTS)
    one.add_argument("--placement", help="default: the adapter's first")
    one.add_argument("--mode", choices=MODES, default="receipt")
    one.add_argument("--ending", choices=ENDINGS, default="created")
    one.add_argument("--layers", nargs="*", default=[], metavar="LAYER")
    options = parser.parse_args()
    if options.adapter:
        placements = PLACEMENTS[options.adapter]
        options.placement = options.placement or placements[0]
        if options.placement not in placements:
            parser.error(f"{options.adapter} takes the placements {', '.join(placements)}")
    return options


def stacks_for(options):
    from .layers import LAYERS
    from .search import stack_from

    if not options.adapter:
        return [stack_from(options.seed + number) for number in range(options.stacks)]
    layers = tuple(options.layers)
    stack = Stack(options.adapter, options.placement, options.mode, options.ending, layers)
    for name in layers:
        if name not in LAYERS or not LAYERS[name].fits(stack):
            sys.exit(f"This stack has no layer named {name}.")
    return [stack]


def compare(stacks):
    """Prints each smallest failure once. Gives the number of stacks that break a law."""
    from .search import failures_among, report

    start = time.monotonic()
    failures = []
    for failure in failures_among(stacks):
        if failure not in failures:
            print(report(failure), end="\n\n", flush=True)
        failures.append(failure)
    seconds = time.monotonic() - start
    print(f"{len(failures):,} of {len(stacks):,} stacks break a law ({seconds:.0f} s).")
    return len(failures)


def main():
    options = parse_options()
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.settings"
    django.setup()
    stacks = stacks_for(options)
    logging.disable()  # Many stacks crash on purpose.
    setup_test_environment(debug=False)
    created = setup_databases(0, interactive=False, aliases={"default"}, serialized_aliases=())
    gc.freeze()
    try:
        return compare(stacks) > 0
    finally:
        connections.close_all()
        teardown_databases(created, verbosity=0)


if __name__ == "__main__":
    sys.exit(main())
