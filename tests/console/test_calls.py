"""Queued calls, and the links between an operation and the functions that it caused."""

import json
import re
from datetime import timedelta
from io import StringIO
from secrets import token_urlsafe

import pytest
from django.core.management import call_command
from django.db import connections
from django.test.utils import CaptureQueriesContext

from django_idempotency import exceptions, reconciliation
from django_idempotency.admin import _lists
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reconciliation, Record
from tests.later import functions
from tests.later.functions import body, raising, receipt, write
from tests.support.api import KEY, create
from tests.support.checkout import fail
from tests.support.console import (
    AUDIT,
    CALLS,
    EVERYTHING,
    RELEASE,
    RESERVATIONS,
    VIEW,
    link,
    listed,
    staff,
    text,
    url,
)

RETRY, DISCARD = f"{CALLS}retry/", f"{CALLS}discard/"


@pytest.fixture(autouse=True)
def fresh_body():
    body.reset()


def give_up(*keys, function=receipt):
    body.reset()
    body.act = raising(exceptions.GiveUp())
    for key in keys:
        function.later(key, card="argument-secret")
    run_due()
    body.act = write


def page_of(key):
    return f"{CALLS}{QueuedCall.objects.get(key=key).pk}/change/"


def ticks(browser):
    return re.findall(r'name="_selected_action" value="([^"]+)"', text(browser.get(CALLS)))


def decide(browser, address, ids):
    return text(browser.post(address, {"id": ids, "note": "checked"}, follow=True))


@pytest.fixture
def each_call():
    give_up("given_up")
    body.act = fail
    receipt.later("failing")
    run_due()
    receipt.after(timedelta(hours=1), "waiting")
    receipt.later("due")


def test_each_state_has_its_list(each_call, operator):
    for state in ("given_up", "failing", "waiting", "due"):
        assert listed(operator, CALLS, state=state) == listed(operator, CALLS, q=state) == [state]
        assert f'summary is-{state}"' in text(operator.get(page_of(state)))
    assert len(listed(operator, CALLS)) == len(listed(operator, CALLS, q="receipt")) == 4
    assert f'href="{CALLS}?q=due"' in text(operator.get(RESERVATIONS, {"q": "due"}))


def test_the_front_page_has_the_alerts_counts_and_each_leads_to_its_rows(
    one_of_each, each_call, operator
):
    call_command("idempotency_status", "--json", stdout=(output := StringIO()))
    *counts, _age = json.loads(output.getvalue()).values()
    tiles = re.findall(r'<a href="([^"]+)"[^>]*>[^<]+<b>(\d+)', text(operator.get("/admin/")))
    assert sorted(int(count) for _, count in tiles) == [0, 0, *[1] * 6]
    assert sum(counts) == 6
    for address, count in tiles:
        assert operator.get(address).context["cl"].result_count == int(count)
    assert "Calls due" not in text(staff("lim", "view_reservation").get("/admin/"))


def test_arguments_and_decisions_need_their_permissions(operator):
    give_up("a")
    assert '"card": "argument-secret"' in text(operator.get(page_of("a")))
    viewer, reconciler = staff("vic", *VIEW), staff("rex", *VIEW, "reconcile")
    for address in (CALLS, page_of("a"), f"{RETRY}?id={ticks(operator)[0]}"):
        assert "argument-secret" not in text(reconciler.get(address))
    assert viewer.get(CALLS, {"arguments__contains": "secret"}).status_code == 400
    assert "/retry/" not in text(viewer.get(page_of("a")))
    stranger = staff("sam", *set(EVERYTHING) - {"view_queuedcall"})
    assert stranger.get(CALLS).status_code == stranger.get(page_of("a")).status_code == 403
    for browser in (viewer, stranger):
        for address in (RETRY, DISCARD):
            assert browser.post(address, {"id": ticks(operator), "note": "x"}).status_code == 403
    assert QueuedCall.objects.given_up().count() == 1


def test_encrypted_arguments_are_shown_while_their_key_is_listed(operator, settings):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [token_urlsafe(32)]
    give_up("a")
    assert "argument-secret" in text(operator.get(page_of("a")))
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [token_urlsafe(32)]
    assert "is not in IDEMPOTENCY_ENCRYPTION_KEYS" in text(operator.get(page_of("a")))


def test_calls_are_retried_in_bulk(each_call, operator):
    form = {"action": "retry_selected", "index": 0, "_selected_action": ticks(operator)}
    page = operator.post(CALLS, form)
    assert "2 were left out. The first: receipt (due) needs no retry. Its state is “Due”." in text(
        page
    )
    assert "required" in text(operator.post(RETRY, {"id": page.context["ids"]}))
    assert "2 calls are due now." in decide(operator, RETRY, page.context["ids"])
    assert "checked" in text(operator.get(page_of("given_up")))
    address, body.act = page_of("given_up"), write
    assert (run_due(), listed(operator, CALLS)) == (3, ["waiting"])
    assert "no longer queued" in text(operator.get(address, follow=True))


def test_a_call_is_discarded_once(operator):
    give_up("a")
    ids = operator.get(link(operator.get(page_of("a")), "Discard")).context["ids"]
    assert "1 call was discarded." in decide(operator, DISCARD, ids)
    assert "olga already settled receipt (a) (call disc" in decide(operator, RETRY, ids)
    page = text(operator.get(f"{AUDIT}{Reconciliation.objects.get().pk}/change/"))
    assert ("checked" in page, "was released" in page, run_due()) == (True, False, 0)


def test_an_old_tab_does_not_discard_a_call_that_was_tried_again(operator):
    give_up("a")
    seen = ticks(operator)
    reconciliation.retry(QueuedCall.objects.get(), note="fixed")
    give_up()
    assert "already settled receipt (a) (call retried), at 2" in decide(operator, DISCARD, seen)
    assert "no longer queued" in decide(operator, DISCARD, ["nonsense", "\0"])
    assert QueuedCall.objects.given_up().count() == 1


def test_a_call_that_has_begun_leads_to_its_record_and_is_not_discarded(operator):
    give_up("a", function=functions.reservation)
    page = operator.get(page_of("a"))
    assert "/discard/" not in text(page)
    assert link(operator.get(link(page, "Open the record")), "A queued call") == page_of("a")
    assert "(a) has begun" in decide(operator, DISCARD, ticks(operator))


def test_a_call_that_waits_for_a_person_says_so(operator):
    body.act = fail
    functions.reservation.later("a")
    run_due()
    functions.run_after(minutes=1)
    assert "needs a decision" in text(operator.get(page_of("a")))


def test_parents_and_children_are_linked_and_shown_before_a_release(operator, serve, alice):
    serve(lambda request: [functions.inner("called"), receipt.later("queued"), fail()])
    alice.post()
    parent, child = (Record.objects.get(key=key) for key in (KEY, "called"))
    for page in (operator.get(url(parent)), operator.get(RELEASE, {"id": parent.command_id})):
        assert (link(page, "inner"), link(page, "receipt")) == (url(child), page_of("queued"))
    for address in (url(child), page_of("queued")):
        assert f'href="{url(parent)}"' in text(operator.get(address))
    assert listed(operator, CALLS, q=parent.command_id) == ["queued"]
    assert sorted(listed(operator, q=parent.command_id)) == [KEY, "called"]


def test_a_tenants_operator_sees_no_other_tenants_rows(
    make_stuck, operator, serve, alice, monkeypatch
):
    serve(create)
    alice.post(key="done")
    give_up("call")
    reconciliation.release(make_stuck("released"), note="not paid")
    own, other, tick = make_stuck("own"), make_stuck("other"), ticks(operator)
    for model in (Record, Reconciliation, QueuedCall):
        model.objects.exclude(key="own").update(schema_name="b")
    monkeypatch.setattr(connections["default"], "schema_name", "a", raising=False)

    assert listed(operator, state="all") == ["own"]
    assert listed(operator, CALLS) == listed(operator, AUDIT) == []
    assert "Nothing matches" in text(operator.get(RESERVATIONS, {"q": "call"}))
    assert "Indeterminate <b>1</b>" in text(operator.get("/admin/"))
    assert "another call gave" not in text(operator.get(url(own, "complete")))
    assert operator.get(url(other)).status_code == 302
    assert "Nothing was changed" in decide(operator, RELEASE, [other.command_id])
    assert "Nothing was changed" in decide(operator, DISCARD, tick)

    monkeypatch.setattr(connections["default"], "schema_name", "public")
    assert (listed(operator), listed(operator, CALLS)) == (["own", "other"], ["call"])


def rows_read(plan):
    own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
    return max([own * plan["Actual Loops"], *map(rows_read, plan.get("Plans", ()))])


@pytest.mark.slow
def test_no_list_reads_more_calls_than_it_may_show(postgresql, operator, monkeypatch):
    monkeypatch.setattr(_lists, "STRETCH", 1000)
    monkeypatch.setattr(_lists, "MAX_LISTED", 25)  # As 1,000 are to over a million.
    with connections["default"].cursor() as cursor:
        cursor.execute("""
            INSERT INTO django_idempotency_queuedcall (
                id, name, key, digest, module, schema_name, arguments, created_at, waiting_since,
                next_try_at, attempts, failure, failing_since, handovers
            )
            SELECT lpad(to_hex(n), 32, '0')::uuid,
                CASE WHEN n % 1000 = 5 THEN 'rare' ELSE 'pay' END,
                n, gen_random_uuid(), '', '', '', now(),
                now(), CASE WHEN n % 4 > 0 THEN now() + (n - 20000) * interval '1 s' END, 2, '',
                CASE WHEN n % 4 = 1 THEN now() END, 0
            FROM generate_series(1, 40000) n;
            ANALYZE django_idempotency_queuedcall
        """)
        states = [{"state": each} for each in ("all", "given_up", "failing", "due", "waiting")]
        rare = [{"function": "rare"}, {"function": "rare", "state": "failing"}]
        for query in (*states, *rare, {"q": "7"}, {"q": "pay"}, None):
            with CaptureQueriesContext(connections["default"]) as queries:
                assert listed(operator, CALLS, **query) if query else text(operator.get("/admin/"))
            for sql in [each["sql"] for each in queries if "_queuedcall" in each["sql"]]:
                cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")
                assert rows_read(cursor.fetchone()[0][0]["Plan"]) < 5000, sql
