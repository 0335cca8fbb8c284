"""Makes the files in `rows/` again, by running each release from git history on SQLite."""

from tempfile import TemporaryDirectory

from .releases import RELEASES, process_of

for release in RELEASES:
    with TemporaryDirectory() as folder:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{folder}/db.sqlite3"}
        with process_of(release, database) as call:
            call("tests.upgrade.capture:capture", release)
