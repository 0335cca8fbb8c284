"""The package as a user gets it: in a new environment and a new project, outside the checkout."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.support.manual import examples
from tests.support.servers import ROOT

MODELS = """
from django.db import models

class Transfer(models.Model):
    amount = models.IntegerField()
"""
VIEWS = """
from django.contrib import admin
from django.urls import path
from rest_framework.serializers import ModelSerializer
from .models import Transfer

class TransferSerializer(ModelSerializer):
    class Meta:
        model = Transfer
        fields = "__all__"

{readme}
create = TransferViewSet.as_view({{"post": "create"}})
urlpatterns = [path("t/", create), path("a/", admin.site.urls)]
"""
SETTINGS = """
INSTALLED_APPS += ["rest_framework", "django_idempotency", "bank"]
ROOT_URLCONF, ALLOWED_HOSTS = "bank.views", ["testserver"]
"""
VISIT = """
from django.test import Client
client, key = Client(), {"Idempotency-Key": "7c9e6679-7425-40de-944b-e07fc1f90ae7"}
for _ in range(2):
    response = client.post("/t/", {"amount": 1}, headers=key)
client.force_login(User.objects.create_superuser("olga"))
page = client.get("/a/django_idempotency/commandreceipt/").content.decode()
print(response["Idempotent-Replay"], Transfer.objects.count(), key["Idempotency-Key"] in page)
"""


@pytest.fixture
def wheel(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    return next(tmp_path.glob("*.whl"))


@pytest.mark.any_database
def test_the_wheel_holds_the_whole_package_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = [path for path in (ROOT / "django_idempotency").rglob("*") if path.is_file()]
    assert packed == {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}
    for ending in ("py.typed", "0001_initial.py", "record.html", "admin.css", "django.mo"):
        assert any(name.endswith(ending) for name in packed)


@pytest.mark.slow
@pytest.mark.any_database
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readmes_example_works_in_a_new_project(wheel, tmp_path, source):
    def run(*command):
        environment = {**os.environ}
        del environment["DJANGO_SETTINGS_MODULE"]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "venv")
    run(
        python, "-m", "pip", "install", "-q", wheel if source == "wheel" else f"git+{ROOT.as_uri()}"
    )
    installed = {line.split("==")[0].lower() for line in run(python, "-m", "pip", "freeze").split()}
    assert not installed & {"psycopg", "drf-spectacular"}
    run(python, "-m", "django", "startproject", "site_", ".")
    run(python, "manage.py", "startapp", "bank")
    (tmp_path / "bank/models.py").write_text(MODELS)
    (tmp_path / "bank/views.py").write_text(VIEWS.format(readme=examples("README.md")[0]))
    with open(tmp_path / "site_/settings.py", "a") as settings:
        settings.write(SETTINGS)
    run(python, "manage.py", "makemigrations", "bank")
    run(python, "manage.py", "migrate")
    assert run(python, "manage.py", "shell", "-c", VISIT).endswith("true 1 True\n")
