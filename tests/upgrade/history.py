"""The release's files, taken from git history."""

import subprocess
import zipfile

from tests.support.servers import ROOT

COMMIT = "e4e6ffa8c7be5bbb129e60d72247224ef722500c"


class NoHistory(Exception):
    pass


def extract(folder, *other_paths):
    archive = folder / "release.zip"
    command = ["git", "archive", f"--output={archive}", COMMIT, "django_idempotency"]
    command += other_paths
    try:
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        raise NoHistory(f"needs git, and a clone whose history has {COMMIT[:7]}") from error
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
