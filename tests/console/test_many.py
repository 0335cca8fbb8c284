"""Decisions about many rows, double clicks, stale pages, and what a page says is so."""

import re
from datetime import timedelta
from secrets import token_urlsafe

import pytest
from django.contrib.auth.models import User
from django.utils import timezone

from django_idempotency import current, reconciliation
from django_idempotency.admin import _bulk, _failures
from django_idempotency.exceptions import GiveUp, RetryAfter
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Reconciliation, Reservation
from django_idempotency.testing import advance
from tests.later import functions
from tests.later.functions import (
    body,
    brief_receipt,
    charge,
    ordered,
    raising,
    receipt,
    reservation,
)
from tests.support.checkout import stalled
from tests.support.console import AUDIT, CALLS, RESERVATIONS, VIEW, link, listed, staff, text, url
from tests.support.servers import ROOT

from .test_calls import DISCARD, RETRY, give_up, page_of, ticks


@pytest.fixture(autouse=True)
def fresh_body():
    body.reset()


def confirm(browser, page, **fields):
    """Sends the confirmation's form. Gives the messages that follow."""
    hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', text(page))
    data = {name: [value for other, value in hidden if other == name] for name, _value in hidden}
    address = page.context.get("action") or page.wsgi_request.get_full_path()
    answer = browser.post(address, {**data, "note": "Checked", **fields}, follow=True)
    return [str(message) for message in answer.context["messages"]]


def follow(browser, address, label, **query):
    return browser.get(link(browser.get(address, query), label))


def fail(function, *keys, error=None):
    body.act = raising(error or TimeoutError())
    for key in keys:
        function.later(key)
    run_due()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "done"),
    [("Try all", "140 calls are due now."), ("Discard all", "140 calls were discarded.")],
)
def test_all_of_one_functions_calls_are_decided_at_once(operator, label, done):
    give_up(*range(140))
    give_up("other", function=functions.hook)
    assert "receipt (140)" in text(operator.get(CALLS, {"state": "given_up"}))
    page = follow(operator, CALLS, label, state="given_up", function="receipt")
    assert "140 calls" in text(page)
    assert text(page).count("GiveUp") == 5
    receipt.later("later")
    fail(receipt, error=GiveUp())
    for _click in range(2):
        assert confirm(operator, page) == [done]
    assert sorted(listed(operator, CALLS, state="given_up")) == ["later", "other"]


def test_a_function_without_calls_matches_none(operator):
    give_up("a", "b")
    answer = operator.get(f"{DISCARD}all/", {"state": "given_up", "function": "gone"}, follow=True)
    assert "Nothing in this list" in text(answer)


def test_what_there_was_no_time_for_is_said(operator, monkeypatch):
    give_up("a", "b")
    monkeypatch.setattr(_bulk, "_MOST_SECONDS", -1)
    page = follow(operator, CALLS, "Try all", state="given_up")
    assert "no time for the last 2" in confirm(operator, page)[-1]


@pytest.mark.slow
def test_all_that_match_are_released(operator):
    fail(reservation, *range(120))
    fail(functions.brief_reservation, "other")
    page = follow(operator, RESERVATIONS, "Release all", state="attention", q="reservation")
    fail(reservation, "later")
    assert confirm(operator, page) == ["Released 120 keys."]
    assert sorted(listed(operator)) == ["later", "other"]


def test_a_row_that_was_not_counted_is_left_alone(operator):
    fail(reservation, "a", "b", "hidden")
    Reservation.objects.filter(key="hidden").update(waits_until=timezone.now() + timedelta(hours=1))
    page = follow(operator, RESERVATIONS, "Release all", state="attention")
    Reservation.objects.update(waits_until=None)
    fail(reservation, "later")
    fields = {name: page.context[name] for name in ("seen_at", "counted")}
    asked_again = operator.post(page.wsgi_request.get_full_path(), {**fields, "note": " "})
    assert confirm(operator, asked_again) == ["Released 2 keys."]
    assert sorted(listed(operator)) == ["hidden", "later"]


def test_a_double_click_does_not_decide_a_second_batch(operator, monkeypatch):
    give_up(*range(5))
    monkeypatch.setattr(_bulk, "_MOST_AT_ONCE", 2)
    page = follow(operator, CALLS, "Discard all", state="given_up")
    for _click in range(2):
        assert confirm(operator, page) == ["2 calls were discarded."]
    assert QueuedCall.objects.count() == 3


@pytest.fixture
def late_success():
    def run(stall):
        body.act = stall
        reservation("late")

    with stalled(run):
        advance(timedelta(minutes=6))
        reconciliation.release(reservation.record("late"), note="Gone", worker_stopped=True)
    return reservation.record("late")


def test_a_key_that_is_known_to_have_succeeded_is_not_released_with_all(operator, late_success):
    fail(reservation, "a", "b")
    page = follow(operator, RESERVATIONS, "Release all")
    assert confirm(operator, page) == ["Released 2 keys."]
    assert listed(operator) == ["late"]


def test_whoever_chooses_that_key_is_warned(operator, late_success):
    page = follow(operator, url(late_success), "It did not happen")
    assert "A worker has reported success for: reservation (late)" in text(page)


def test_calls_that_cannot_be_discarded_are_not_counted_or_are_named(operator):
    give_up("unsettled", function=reservation)
    body.act = lambda: current().step("mail", raising(GiveUp()), mode="reservation")
    charge.later("with an unsettled step")
    run_due()
    give_up("a", "b", "c")
    page = follow(operator, CALLS, "Discard all", state="given_up")
    assert "These 3 calls" in text(page)
    reconciliation.retry(QueuedCall.objects.get(key="c"), note="Mended")
    done, left_alone = confirm(operator, page)
    assert done == "2 calls were discarded."
    assert left_alone.startswith("1 of them had changed")


def test_a_call_whose_operation_runs_elsewhere_is_not_offered_for_discarding(operator):
    give_up("a", function=charge)

    def run_directly(stall):
        body.act = stall
        charge("a", card="argument-secret")

    with stalled(run_directly):
        assert set(operator.get(page_of("a")).context["decisions"]) == {"retry"}
        answer = operator.get(f"{DISCARD}all/", {"state": "given_up"}, follow=True)
        assert "Nothing in this list can be decided" in text(answer)


@pytest.mark.parametrize(("function", "is_warned"), [(receipt, False), (brief_receipt, True)])
def test_a_retry_warns_of_a_retention_only_if_there_is_one(operator, function, is_warned):
    give_up("a", function=function)
    assert ("retention" in text(follow(operator, page_of("a"), "Try again"))) == is_warned


@pytest.mark.slow
def test_a_double_click_and_a_stale_page_each_get_one_true_sentence(operator):
    give_up(*range(40))
    page = operator.get(RETRY, {"id": ticks(operator)})
    for _click in range(2):
        assert confirm(operator, page) == ["40 calls are due now."]
    [sentence] = confirm(operator, page, note="Another note")
    assert sentence.startswith("None of the 40 was changed. The first: olga already settled")


def test_a_double_click_on_a_release(operator):
    fail(reservation, 10)
    page = follow(operator, url(reservation.record(10)), "It did not happen")
    assert confirm(operator, page)[0].startswith("Released reservation (10).")
    assert confirm(operator, page) == ["Released 1 key."]


@pytest.mark.parametrize("mishap", ["it is tried again", "the session ends"])
def test_a_note_is_kept(operator, mishap):
    fail(receipt, "a", "b")
    page = follow(operator, page_of("a"), "Try again")
    if mishap == "the session ends":
        operator.logout()
    else:
        functions.run_after(minutes=1)
    operator.post(page.context["action"], {"id": page.context["ids"], "note": "A long story"})
    operator.force_login(User.objects.get(username="olga"))
    assert "A long story" not in text(follow(operator, page_of("b"), "Try again"))
    assert "A long story" in text(follow(operator, page_of("a"), "Try again"))


def test_a_missing_worker_is_named_after_a_few_minutes(operator):
    receipt.later(1)
    assert "idempotency_worker" not in text(operator.get("/admin/"))
    advance(timedelta(minutes=20))
    page = text(operator.get("/admin/"))
    assert "manage.py idempotency_worker" in page
    assert "Calls due <b>1</b><small>for 20" in page


def test_a_failing_operation_is_counted_once(operator):
    fail(charge, 1)
    advance(timedelta(minutes=20))
    assert re.findall(r">([\w ]+) <b>1<", text(operator.get("/admin/"))) == ["Calls failing"]


@pytest.mark.parametrize("function", [reservation, charge], ids=["its record", "a step"])
def test_a_call_that_waits_for_a_person_still_says_so_without_a_worker(operator, function):
    time_out = raising(TimeoutError())
    body.act = time_out
    if function is charge:
        body.act = lambda: current().step("mail", time_out, mode="reservation")
    function.later("a")
    run_due()
    advance(timedelta(minutes=20))
    assert re.findall(r">([\w ]+) <b>1<", text(operator.get("/admin/"))) == ["Indeterminate"]
    page = text(operator.get(page_of("a")))
    assert ">Waits for a person<" in page
    assert "needs a decision" in page


def test_a_failing_call_says_why_and_when(operator):
    fail(receipt, "a", error=ValueError("No such <b>PaymentMethod"))
    page = operator.get(page_of("a"))
    for words in ("No such <b>Pay", "Traceback", "Last tried", "Next try", "To be given up after"):
        assert words in text(page)
    assert b"<b>Pay" not in page.content
    assert "PaymentMethod" not in text(staff("vic", *VIEW).get(page_of("a")))


def test_each_waiting_call_says_what_for(operator):
    fail(reservation, "person")
    fail(ordered, "provider", "turn", error=RetryAfter(3600))
    receipt.after(timedelta(hours=1), "delay")
    page = text(operator.get(CALLS, {"state": "waiting"}))
    for label in ("Waits for a person", "Told to wait", "Held", "Delayed"):
        assert f">{label}<" in page
    assert link(operator.get(page_of("turn")), r"ordered \(") == page_of("provider")
    assert link(operator.get(page_of("person")), r"reservation \(") == url(
        reservation.record("person")
    )


def test_a_discard_names_the_step_in_doubt(operator):
    body.act = lambda: current().step("refund", raising(GiveUp()), mode="resumable")
    charge.later("a")
    run_due()
    page = follow(operator, page_of("a"), "Discard")
    assert "<code>charge/refund</code>" in text(page)
    assert confirm(operator, page) == ["1 call was discarded."]
    assert "Left unfinished" in text(operator.get(url(charge.record("a"))))


def test_settling_the_record_of_a_given_up_call_leads_to_that_call(operator):
    give_up("a", function=reservation)
    page = follow(operator, url(reservation.record("a")), "It did not happen")
    answer = operator.post(
        page.context["action"], {"id": page.context["ids"], "note": "x"}, follow=True
    )
    assert "still given up" in text(answer)
    assert "next retry will" not in text(answer)
    assert set(answer.context["decisions"]) == {"retry", "discard"}
    assert run_due() == 0


def test_a_slow_workers_operation_has_a_warning_and_its_late_result_needs_attention(operator):
    def start(stall):
        body.act = lambda: current().step("charge", stall, mode="resumable")
        charge(1)

    with stalled(start):
        advance(timedelta(minutes=6))
        assert "is only slow" in text(operator.get(url(charge.record(1))))
        assert "may only be slow" in text(follow(operator, url(charge.record(1)), "It happened"))
        reconciliation.complete(charge.record(1), result=None, note="Charged by hand")
    assert Reconciliation.objects.filter(needs_attention=True).count() == 1


def test_an_earlier_decision_is_not_blamed_for_a_stale_form(operator):
    fail(charge, 1)
    reconciliation.release(charge.record(1), by="sam", note="Go on")
    advance(timedelta(minutes=20))
    page = follow(operator, url(charge.record(1)), "Let it resume")
    run_due()
    [sentence] = confirm(operator, page)
    assert "has changed since you saw it" in sentence


def test_a_missing_encryption_key_is_given_as_the_reason(operator, settings):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [token_urlsafe(32)]
    fail(reservation, 1)
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [token_urlsafe(32)]
    page = text(operator.get(url(Reservation.objects.get())))
    assert "Keys for providers" in page
    assert "is not in IDEMPOTENCY_ENCRYPTION_KEYS" in page


def test_the_trail_finds_accented_words_in_the_codes_notes(operator):
    body.act = lambda: current().note(shop="São João") or 1 / 0
    reservation.later(1)
    run_due()
    reconciliation.release(reservation.record(1), note="Checked")
    assert listed(operator, AUDIT, q="São João") == ["1"]


def test_our_own_failures_are_translated(operator):
    receipt.later("a")
    QueuedCall.objects.update(failure="its process was killed by SIGKILL")
    page = text(operator.get(page_of("a"), headers={"Accept-Language": "pt-BR"}))
    assert "encerrado por SIGKILL" in page


@pytest.mark.any_database
def test_each_translated_failure_is_one_that_the_package_writes():
    sources = [
        path for path in ROOT.glob("django_idempotency/_*/*.py") if "admin" not in path.parts
    ]
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in sources))
    for template in _failures._TEXTS:
        assert max(re.split(r"%\(\w\)s", template), key=len).strip(", ") in source
