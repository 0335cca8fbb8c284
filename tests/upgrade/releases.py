"""The earlier releases, taken from git history and run in a process of their own."""

import multiprocessing
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pytest

from tests.support.servers import ROOT


class Release(NamedTuple):
    version: str
    commit: str
    migration: str


V1_0 = Release("1.0", "e4e6ffa8c7be5bbb129e60d72247224ef722500c", "0001_initial")
V1_1 = Release("1.1", "bec980335baa8225c6a834b8c18e5a972f8760ff", "0004_search_indexes")
V2_0 = Release("2.0", "b706fab412e8d6909da3633e7e727d7211430cf3", "0006_one_spelling")
RELEASES = (V1_0, V1_1, V2_0)
FORMAT_1 = (V1_0, V1_1)
SINCE_1_1 = RELEASES[RELEASES.index(V1_1) :]
SINCE_2_0 = RELEASES[RELEASES.index(V2_0) :]


def only(releases):
    """A mark that keeps a test to these releases."""
    versions = [release.version for release in releases]
    return pytest.mark.parametrize("release", releases, ids=versions, indirect=True)


class NoHistory(Exception):
    pass


@contextmanager
def process_of(release, database):
    """Gives `call("module:function", *arguments)`, which runs under the release's package."""

    def call(name, *arguments):
        pipe.send((name, arguments))
        assert pipe.poll(120), f"{name} did not return in version {release.version}"
        return pipe.recv()  # An EOFError means that it raised, and printed its traceback.

    with TemporaryDirectory() as folder:
        _extract(release, folder)
        pipe, far_end = multiprocessing.Pipe()
        with far_end:
            command = [sys.executable, "-m", "tests.upgrade.process", folder, str(far_end.fileno())]
            process = subprocess.Popen(command, cwd=ROOT, pass_fds=[far_end.fileno()])
        with process, pipe:
            try:
                pipe.send(database)
                yield call
            finally:
                process.kill()


def _extract(release, folder):
    archive = f"{folder}/release.zip"
    command = ["git", "archive", f"--output={archive}", release.commit, "django_idempotency"]
    try:
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise NoHistory(f"needs git, and a clone whose history has {release.commit[:7]}") from error
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
