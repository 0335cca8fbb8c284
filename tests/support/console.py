"""The console, as an operator's browser sees it."""

import html
import re

from django.contrib.auth.models import Permission, User
from django.test import Client
from model_bakery import baker

RESERVATIONS = "/admin/django_idempotency/reservation/"
RECEIPTS = "/admin/django_idempotency/commandreceipt/"
CALLS = "/admin/django_idempotency/queuedcall/"
AUDIT = "/admin/django_idempotency/reconciliation/"
RELEASE = f"{RESERVATIONS}release/"
VIEW = ("view_reservation", "view_commandreceipt", "view_queuedcall", "view_reconciliation")
EVERYTHING = (*VIEW, "reconcile", "erase_response", "view_response")


def staff(name, *codenames, **fields):
    user = baker.make(User, username=name, is_staff=True, **fields)
    user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
    browser = Client()
    browser.force_login(user)
    return browser


def url(record, page="change"):
    return f"{RECEIPTS if record.mode == 'receipt' else RESERVATIONS}{record.command_id}/{page}/"


def text(response):
    assert response.status_code == 200
    return html.unescape(response.content.decode())


def link(response, label):
    return re.search(rf'<a [^>]*?href="([^"]+)"[^>]*>(?:<[^>]+>)*{label}', text(response))[1]


def listed(browser, address=RESERVATIONS, /, **query):
    return [row.key for row in browser.get(address, query).context["cl"].result_list]


def ticks(browser, **query):
    """The values of the list's check boxes."""
    page = text(browser.get(RESERVATIONS, query))
    return re.findall(r'name="_selected_action" value="([^"]+)"', page)


def submit_ticks(browser, ticked, **fields):
    form = {"action": "release_selected", "index": 0, "_selected_action": ticked, **fields}
    return browser.post(RESERVATIONS, form, follow=True)


COMPLETION = {
    "status": 201,
    "content_type": "application/json",
    "body": '{"id": 7}',
    "note": "paid",
}
