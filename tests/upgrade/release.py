"""The release, run beside today's code on the tests' database."""

import multiprocessing
import subprocess
import sys
from functools import partial

from django.db import connection

from tests.support.concurrency import PATIENCE
from tests.support.servers import ROOT


class RaisedByRelease(Exception):
    """Its message is the traceback in the release's process."""


class ReleaseProcess:
    def __init__(self, folder):
        self.pipe, far_end = multiprocessing.Pipe()
        with far_end:
            command = [sys.executable, "-m", "tests.upgrade.process", folder, str(far_end.fileno())]
            self.process = subprocess.Popen(command, cwd=ROOT, pass_fds=[far_end.fileno()])
        self.pipe.send(connection.settings_dict)

    def call(self, function, /, *args, **kwargs):
        """One call at a time."""
        self.pipe.send(partial(function, *args, **kwargs))
        if not self.pipe.poll(PATIENCE):
            self.close()  # Or the next call would get this one's result.
            raise TimeoutError("The release's process did not answer.")
        result, traceback = self.pipe.recv()
        if traceback:
            raise RaisedByRelease(traceback)
        return result

    def close(self):
        self.process.kill()
        self.process.wait()
        self.pipe.close()


class InRelease:
    """Stands for a `Project`, whose methods it runs in the release's process."""

    def __init__(self, process, project):
        self._process, self._project = process, project

    def __getattr__(self, name):
        return partial(self._process.call, getattr(self._project, name))
