import os
import shutil
import subprocess
import sys
from gettext import GNUTranslations

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management.sql import emit_post_migrate_signal
from django.db import transaction
from django.test import Client

from django_idempotency.models import Record
from tests.support.api import refusal
from tests.support.console import COMPLETION, RECEIPTS, RESERVATIONS, listed, text, url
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
    assert "A execução terminou com <code>TimeoutError</code>" in page


def test_the_consoles_words_agree_with_their_nouns(make_stuck, serve, alice, client):
    client.force_login(User.objects.create_superuser("olga"))
    client.defaults["HTTP_ACCEPT_LANGUAGE"] = "pt-BR"
    stuck = make_stuck("stuck")
    serve(mode="receipt")
    alice.post()
    Record.objects.update(actor="anonymous")
    receipts, reservations = text(client.get(RECEIPTS)), text(client.get(RESERVATIONS))
    assert (">Concluído<" in receipts, "Concluída" in receipts) == (True, False)
    assert [word for word in (">Todas<", "anônimo") if word not in reservations] == []
    assert listed(client, q="anônimo") == ["stuck"]
    page = client.post(url(stuck, "complete"), {**COMPLETION, "body": "{x"})
    assert "não é um JSON válido: veja a linha 1, coluna 2." in text(page)


@pytest.mark.parametrize("status", [403, 404])
def test_the_examples_error_pages_are_translated_and_lead_back(status):
    browser = Client(enforce_csrf_checks=True, headers=PORTUGUESE)
    page = browser.post("/login/") if status == 403 else browser.get("/nowhere/")
    assert page.status_code == status
    assert '<a href="/send/">Voltar ao formulário</a>' in page.text


def test_permissions_are_named_in_the_projects_language(settings):
    ours = Permission.objects.filter(content_type__app_label="django_idempotency")
    settings.LANGUAGE_CODE = "pt-br"
    with transaction.atomic():
        ours.filter(codename="reconcile").delete()
        ours.filter(codename="view_response").update(name="Our own name")
        emit_post_migrate_signal(0, False, "default")
        names = sorted(ours.values_list("name", flat=True))
        transaction.set_rollback(True)
    assert [name.split()[0] for name in names] == ["Our", *["Pode"] * 6]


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
