import os
import shutil
import subprocess
import sys
from gettext import GNUTranslations

import pytest
from django.contrib.auth.models import User

from tests.support.api import refusal
from tests.support.servers import ROOT

pytestmark = pytest.mark.any_database
PORTUGUESE = {"Accept-Language": "pt-BR"}


def test_a_refusal_is_translated_but_its_code_is_not(serve, alice):
    serve()
    response = alice.post(key="", headers=PORTUGUESE)
    assert refusal(response) == (400, "key_invalid")
    assert response.json()["detail"] == (
        "A chave de idempotência deve ser um texto de 1 a 255 caracteres ASCII imprimíveis."
    )


def test_the_admin_is_translated(make_stuck, client):
    client.force_login(User.objects.create_superuser("olga"))
    address = f"/admin/django_idempotency/reservation/{make_stuck().command_id}/change/"
    page = client.get(address, headers=PORTUGUESE).content.decode()
    assert "Não aconteceu" in page
    assert "A requisição terminou com <code>TimeoutError</code>" in page


def test_the_compiled_catalogue_has_every_message(program, tmp_path):
    def compiled(package):
        with open(package / "locale/pt_BR/LC_MESSAGES/django.mo", "rb") as file:
            return {key: text for key, text in GNUTranslations(file)._catalog.items() if key}

    copy = shutil.copytree(ROOT / "django_idempotency", tmp_path / "package")
    program("xgettext")
    makemessages = [sys.executable, "-P", "-m", "django", "makemessages", "-l", "pt_BR"]
    subprocess.run(makemessages, cwd=copy, env={"PATH": os.environ["PATH"]}, check=True)
    report = subprocess.check_output(
        [program("msgfmt"), "--check-format", "--statistics", "-o", "django.mo", "django.po"],
        cwd=copy / "locale/pt_BR/LC_MESSAGES",
        env={},
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert report == f"{report.split()[0]} translated messages.\n"
    assert compiled(copy) == compiled(ROOT / "django_idempotency")
