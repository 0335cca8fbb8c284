"""Makes files in `rows/`, by running their releases from git history on SQLite."""

from argparse import ArgumentParser
from tempfile import TemporaryDirectory

from .releases import RELEASES, process_of

releases = {release.version: release for release in RELEASES}
parser = ArgumentParser(prog="python -m tests.upgrade", description=__doc__)
# There is no default, because a capture replaces every key and id in its file.
parser.add_argument("versions", nargs="+", choices=releases, help="the releases to capture")

for version in parser.parse_args().versions:
    release = releases[version]
    with TemporaryDirectory() as folder:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db.sqlite3"}
        with process_of(release, database) as call:
            call("tests.upgrade.capture:capture", release)
