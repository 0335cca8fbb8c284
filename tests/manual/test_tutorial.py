"""The tutorial, followed from top to bottom in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import requests

from tests.support.manual import listings
from tests.support.servers import ROOT, Server

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

TUTORIAL = "docs/tutorial.md"


class Reader(Server):
    """Does what each listing says. The server is the one that the reader is told to start."""

    user = None
    runserver = None

    def prepare(self):
        path = os.pathsep.join([f"{self.folder}/.venv/bin", str(Path(sys.executable).parent)])
        self.environment = {**os.environ, "PATH": f"{path}{os.pathsep}{os.environ['PATH']}"}
        for name in ("DJANGO_SETTINGS_MODULE", "PYTHONPATH"):
            self.environment.pop(name, None)

    def command(self):
        return [*shlex.split(self.runserver), "--noreload"]

    def start(self):
        if self.runserver and not (self.process and self.process.poll() is None):
            super().start()

    def follow(self, language, text):
        text = text.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")
        if file := re.match(r"# (Add to )?(\S+)\n", text):
            with open(self.folder / file[2], "a" if file[1] else "w") as opened:
                opened.write(text)
            self.stop()  # In place of the reloader, which gives no sign that it has finished.
        elif language == "console":
            self.expect(*text.removeprefix("$ ").split("\n", 1))
        elif "runserver" in text:
            self.runserver = text
        else:
            self.shell(text)

    def expect(self, command, output):
        if "send.sh" in command:
            self.start()
        pattern = re.escape(output.strip()).replace(re.escape("..."), ".+")
        printed = self.shell(command).strip()
        assert re.fullmatch(pattern, printed), f"{command} printed:\n{printed}"

    def shell(self, script):
        return subprocess.check_output(
            ["sh", "-ec", script], cwd=self.folder, env=self.environment, text=True, timeout=300
        )

    def assert_the_admin_is_where_the_tutorial_says(self):
        (url,) = re.findall("<(http.*?)>", (ROOT / TUTORIAL).read_text())
        with requests.Session() as browser:
            browser.trust_env = False
            login = browser.get(url.replace(":8000", f":{self.port}"))
            token = browser.cookies["csrftoken"]
            form = {"username": "alice", "password": "secret", "csrfmiddlewaretoken": token}
            assert "rent-march" in browser.post(login.url, form).text


@pytest.fixture
def reader(program):
    program("curl")
    with Reader() as reader:
        yield reader


def test_from_the_installation_on(reader):
    (_, install), *steps = listings(TUTORIAL)
    reader.shell(install.replace("path/to/this/clone", shlex.quote(str(ROOT))))
    for language, text in steps:
        reader.follow(language, text)
        if "idempotency_status" in text:
            reader.assert_the_admin_is_where_the_tutorial_says()
    assert (reader.folder / "payments.txt").read_text().count("paid") == 1
