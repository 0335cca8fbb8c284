"""What happened to this order?"""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from rest_framework.response import Response

from django_idempotency import Policy, current, once, reconciliation
from django_idempotency.exceptions import GiveUp
from django_idempotency.maintenance import purge_expired, run_due
from django_idempotency.models import PastCall, QueuedCall, Record
from tests.later.functions import body as shared_body
from tests.later.functions import brief_receipt, run_after
from tests.support.console import VIEW, staff, text, url

troubles = {}


def meet_trouble(name, order):
    if (name, order) in troubles:
        raise troubles[name, order]


@once("tree.collect", key=str, mode="resumable")
def collect(order):
    current().step("charge", lambda: {"id": "ch_São"}, mode="resumable")
    settle.later(order)


@once("tree.settle", key=str, mode="resumable")
def settle(order):
    current().step("payout", lambda: "refused", mode="resumable")
    current().step("refund", meet_trouble, "refund", order, mode="resumable")
    mail.later(order)


@once("tree.mail", key=str, mode="receipt")
def mail(order):
    meet_trouble("mail", order)


@pytest.fixture
def place(serve, alice):
    """Posts a request that does this, and runs what is due. Gives the request's record."""
    troubles.clear()
    receipt = Policy(mode="receipt")

    def post(act, key="order", *, runs=True):
        serve(lambda request: (act() and None) or Response(status=201), receipt)
        assert alice.post(key=key).status_code == 201
        if runs:
            run_due()
        return Record.objects.get(key=key, kind="request")

    return post


def section(browser, record, name):
    found = re.search(rf'id="{name}">(.*?)</section>', text(browser.get(url(record))), re.S)
    return " ".join(re.sub("<[^>]+>", " ", found[1]).split()) if found else ""


def test_a_finished_order_shows_each_part_once_with_its_short_results(place, operator):
    order = place(lambda: collect.later(1))
    tree = section(operator, order, "caused")
    names = re.findall(r"tree\.\w+|(?<=Step )\w+", tree)
    assert names == ["tree.collect", "charge", "tree.settle", "payout", "refund", "tree.mail"]
    assert '{"id": "ch_São"}' in tree
    assert '"refused"' in tree
    assert section(operator, order, "unfinished") == ""
    assert "refused" not in section(staff("vic", *VIEW), order, "caused")
    of_receipts = staff("rita", "view_commandreceipt", "view_response")
    assert "refused" not in section(of_receipts, order, "caused")
    assert '"refused"' in text(operator.get(url(settle.record(1))))


@pytest.mark.parametrize(("where", "name"), [("refund", "tree.settle"), ("mail", "tree.mail")])
def test_unfinished_work_stands_out_at_any_depth(place, operator, where, name):
    troubles[where, 1] = TimeoutError()
    order = place(lambda: collect.later(1))
    assert f"{name} 1 Failing TimeoutError" in section(operator, order, "unfinished")
    assert section(operator, order, "caused").count(name) == 1


@pytest.mark.parametrize("first_has_run", [True, False])
def test_a_key_that_two_operations_queued_belongs_to_both(place, operator, first_has_run):
    webhook = place(lambda: settle.later(1), "webhook", runs=first_has_run)
    order = place(lambda: collect.later(1))
    assert not QueuedCall.objects.exists()
    for cause in (webhook, order):
        assert "Step refund" in section(operator, cause, "caused")
    page = text(operator.get(url(settle.record(1))))
    for way_back in (webhook, collect.record(1), order):
        assert f'href="{url(way_back)}"' in page


def test_a_duplicates_place_is_purged_with_its_record(place):
    shared_body.reset()
    brief_receipt(1)
    place(lambda: brief_receipt.later(1))
    assert PastCall.objects.exists()
    run_after(hours=3)
    purge_expired()
    assert not PastCall.objects.exists()


@pytest.mark.parametrize("where", ["refund", "mail"])
def test_a_discarded_call_stays_with_who_and_why(place, operator, where):
    troubles[where, 1] = GiveUp()
    order = place(lambda: collect.later(1))
    reconciliation.discard(QueuedCall.objects.get(), by="ana", note="Refunded by hand")
    for name in ("caused", "unfinished"):
        assert re.search("Discarded by ana at .*: Refunded by hand", section(operator, order, name))
    assert "by hand" not in section(staff("vic", "view_commandreceipt"), order, "caused")


@pytest.mark.slow
def test_a_batch_is_summed_up_and_costs_no_more_queries(place, operator):
    def queries_for(order):
        with CaptureQueriesContext(connection) as queries:
            operator.get(url(order))
        return len(queries)

    troubles["mail", 5] = troubles["mail", 140] = TimeoutError()
    small = place(lambda: [collect.later(number) for number in range(12)], "small")
    large = place(lambda: [collect.later(number) for number in range(100, 160)], "large")
    tree = section(operator, large, "caused")
    assert "tree.collect 60 Completed" in tree
    assert tree.count("tree.mail") == 1
    assert "tree.mail 140 Failing" in section(operator, large, "unfinished")
    assert queries_for(large) == queries_for(small)
