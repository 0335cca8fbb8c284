"""Functions, resumable operations and their steps."""

import re
from decimal import Decimal

import pytest

from django_idempotency import current, exceptions, once, presets, reconciliation
from django_idempotency.admin import _records
from django_idempotency.models import Reconciliation, Reservation
from tests.support.api import let_time_pass
from tests.support.checkout import fail, operation, resumable, stalled, step, write
from tests.support.console import (
    AUDIT,
    COMPLETION,
    RELEASE,
    RESERVATIONS,
    VIEW,
    link,
    listed,
    staff,
    text,
    ticks,
    url,
)


def checkout(mail=lambda: "sent", mode="reservation"):
    def send():
        current().note(recipient="ana@example.com")
        return mail()

    return lambda op: [op.step("order", write, mode="receipt"), op.step("mail", send, mode=mode)]


def stopped(body):
    attempt = resumable(body)
    with pytest.raises(TimeoutError):
        attempt()
    return attempt


def interrupted():
    return stopped(lambda op: [op.step("order", write, mode="receipt"), fail()])


def choose(operator, record, label):
    return link(operator.get(url(record)), label)


def release(operator, address, **fields):
    form = {"id": address.partition("id=")[2], "note": "checked", **fields}
    return text(operator.post(RELEASE, form, follow=True))


def complete(operator, address, result):
    return text(operator.post(address, {"result": result, "note": "checked"}, follow=True))


def test_an_operation_lists_its_steps_and_points_at_the_stuck_one(operator):
    stopped(checkout(fail))
    let_time_pass(minutes=6)
    page = text(operator.get(url(operation())))
    order, mail = page.partition('class="idempotency-steps"')[2].split("</li>")[:2]
    assert (">order<" in order, "Completed" in order, "Needs a" in order) == (True, True, False)
    for expected in (
        ">mail<",
        "Indeterminate",
        "Needs a person",
        "TimeoutError",
        "ana@example.com",
    ):
        assert expected in mail
    assert "Blocked by a step" in page
    assert (listed(operator), listed(operator, state="interrupted")) == (["k/mail"], [])
    assert url(operation()) in text(operator.get(url(step("mail"))))
    assert "It happened" not in text(staff("vic", *VIEW).get(url(operation())))


def test_a_blocked_operation_shows_its_results_and_provider_keys(operator):
    keys = []

    def body(op):
        keys.extend(map(op.downstream_key, ("charge", "refund")))
        op.step("charge", lambda: "ch_secret", mode="resumable")
        op.step("mail", fail, mode="reservation")

    stopped(body)
    page = text(operator.get(url(operation()), {"name": "refund"}))
    assert [each for each in ("ch_secret", "Resumable ·", *keys) if each not in page] == []
    page = text(staff("vic", *VIEW).get(url(operation()), {"name": "refund"}))
    assert [each for each in ("ch_secret", *keys) if each in page] == []


def test_a_completion_shows_what_another_call_gave(operator):
    send = once("send", key=lambda to: to, mode="reservation")(lambda to: {"id": f"msg_{1 // to}"})
    send(1)
    with pytest.raises(ZeroDivisionError):
        send(0)
    address = url(send.record(0), "complete")
    assert '"id": "msg_1"' in text(operator.get(address))
    assert "msg_1" not in text(staff("vic", *VIEW, "reconcile").get(address))


def test_a_step_is_completed_from_its_operations_page(operator):
    attempt = stopped(checkout(fail))
    address = choose(operator, operation(), "It happened")
    assert 'name="status"' not in text(operator.get(address))
    page = complete(operator, address, '{"fee": {"$type": "decimal", "value": "1.10"}}')
    assert "Completed checkout/mail (k/mail). The next retry will resume the operation." in page
    assert listed(operator, state="interrupted") == ["k"]
    assert attempt()[1] == {"fee": Decimal("1.10")}


def test_a_released_step_runs_again(operator):
    attempt = stopped(checkout(fail))
    address = choose(operator, operation(), "It did not happen")
    assert "You are releasing 1 step." in text(operator.get(address))
    assert "Not done" in release(operator, address)
    assert attempt(checkout())[1] == "sent"


def test_an_operation_waits_for_its_step(operator):
    stopped(with_a_key(checkout(fail, "resumable")))
    mail = ticks(operator, q="k/mail")[0]
    assert "its operation will resume" in release(operator, f"id={mail}")
    let_time_pass(hours=13)
    assert listed(operator) == ["k", "k/mail"]
    assert "the step “mail” of k has to" in release(operator, f"id={ticks(operator)[0]}")
    page = release(operator, choose(operator, operation(), "It did not happen"))
    assert "Retries of k are still refused" in page
    assert "next retry will" not in page
    page = release(operator, choose(operator, operation(), "Let it resume"))
    assert "Released checkout (k). The next retry will resume the operation." in page


def test_completing_a_step_too_late_promises_no_retry(operator):
    attempt = stopped(with_a_key(checkout(fail)))
    let_time_pass(hours=13)
    page = complete(operator, choose(operator, operation(), "It happened"), "1")
    assert "Retries of k are still refused" in page
    with pytest.raises(exceptions.Indeterminate):
        attempt()


def test_a_released_step_whose_worker_went_on_is_in_its_operations_history(operator):
    with stalled(lambda stall: resumable(checkout(stall))()):
        let_time_pass(hours=1)
        reconciliation.release(step("mail"), note="not in the log", worker_stopped=True)
    for browser in (staff("lim", "view_reservation"), operator):
        page = text(browser.get(url(operation())))
        assert "mail” after it was settled" in page
        assert "Not done" not in page
        assert ("not in the log" in page) == (browser is operator)
    assert listed(operator, AUDIT, q="k") == ["k/mail", "k/mail"]


def with_a_key(body):
    """Its own code is then in doubt, and not only its step."""
    return lambda op: op.downstream_key("outside") and body(op)


def test_an_interrupted_operation_needs_attention_after_some_minutes(operator):
    stopped(with_a_key(lambda op: fail()))
    assert (listed(operator), listed(operator, state="interrupted")) == ([], ["k"])
    assert "Interrupted <b>1</b>" in text(operator.get("/admin/"))
    assert "still unfinished" not in text(operator.get(url(operation())))
    let_time_pass(minutes=6)
    assert listed(operator) == ["k"]
    assert "still unfinished" in text(operator.get(url(operation())))
    let_time_pass(hours=13)
    assert (listed(operator), listed(operator, state="interrupted")) == (["k"], [])
    assert "Providers forget keys" in text(operator.get(url(operation())))


def test_a_late_success_needs_attention_until_it_is_noted(operator):
    with stalled(lambda stall: resumable(checkout(stall))()):
        let_time_pass(hours=1)
        reconciliation.release(step("mail"), note="not in the log", worker_stopped=True)
    late = operator.get(link(operator.get("/admin/"), "Late results <b>1"))
    assert [each.action for each in late.context["cl"].result_list] == ["late_result"]
    entry = choose(operator, operation(), "Open the late result")
    address, viewer = link(operator.get(entry), "Note the late result"), staff("vic", *VIEW)
    assert address not in text(viewer.get(entry))
    assert viewer.post(address, {"note": "x"}).status_code == 403
    assert "required" in text(operator.post(address))
    first, again = (text(operator.post(address, {"note": "sent once"}, follow=True)) for _ in "12")
    assert ("is noted" in first, "sent once" in first, "fails the" in first) == (True, True, False)
    assert "Nothing was changed: olga already" in again
    assert listed(operator, AUDIT, state="attention") == []
    assert "after it was released" not in text(operator.get(url(operation())))


def test_an_operation_stays_listed_while_one_more_retry_runs(operator):
    attempt = interrupted()
    let_time_pass(minutes=6)
    with stalled(lambda stall: attempt(lambda op: [stall(), fail()])):
        assert listed(operator) == listed(operator, state="interrupted") == ["k"]
        assert listed(operator, state="running") == []


def test_a_long_operation_shows_its_start_and_its_end(operator, monkeypatch):
    monkeypatch.setattr(_records, "_MAX_SHOWN", 51)

    def paying(count):
        return lambda op: [[op.step(f"p{n}", int, mode="receipt") for n in range(count)], fail()]

    stopped(paying(54))
    page = text(operator.get(url(operation())))
    assert re.findall(r">p(\d+)</a>", page) == [*map(str, range(51)), "53"]
    assert "2 finished steps are not shown" in page
    address = choose(operator, operation(), "Let it resume")
    assert 'name="reached" value="p52"' in text(operator.get(address))
    Reservation.objects.update(step_names=[*operation().step_names[:-1], "p54"])
    assert "has changed since" in release(operator, address)


def test_a_release_waives_the_ticked_steps(operator):
    attempt = interrupted()
    with pytest.raises(exceptions.Indeterminate):
        attempt(lambda op: "new code")
    address = choose(operator, operation(), "Let it resume")
    assert 'name="reached" value="order"' in text(operator.get(address))
    assert "valid choice" in release(operator, address, reached=["ordre"])
    assert "Released checkout (k)." in release(operator, address, reached=["order"])
    assert (attempt(lambda op: "new code"), Reconciliation.objects.count()) == ("new code", 1)
    assert "Waived" in text(operator.get(url(operation())))


def test_a_decision_is_for_the_attempt_that_was_shown(operator):
    attempt = interrupted()
    releasing, completing = (
        choose(operator, operation(), label) for label in ("Let it resume", "It happened")
    )
    with pytest.raises(TimeoutError):
        attempt()
    for page in (
        release(operator, releasing),
        release(operator, f"id={operation().command_id}"),
        complete(operator, completing, "1"),
        complete(operator, url(operation(), "complete"), "1"),
    ):
        assert "k has changed since you saw it" in page
    reconciliation.release(operation(), note="checked", by="sam")
    attempt(lambda op: op.step("order", write, mode="receipt"))
    assert "sam already settled checkout (k) (released), at 2" in release(operator, releasing)
    assert Reconciliation.objects.count() == 1


def test_a_slow_worker_that_began_another_step_voids_the_page(operator):
    def body(stall):
        return lambda op: [stall(), op.step("order", write, mode="receipt"), fail()]

    with stalled(lambda stall: resumable(body(stall))()):
        let_time_pass(hours=1)
        address = choose(operator, operation(), "It happened")
    assert "has changed since" in complete(operator, address, "1")


def test_a_resumable_request_is_completed_with_a_response(operator, serve, alice):
    serve(lambda request: fail(), presets.RESUMABLE)
    alice.post()
    operator.post(choose(operator, operation(), "It happened"), COMPLETION)
    assert alice.post().json() == {"id": 7}
    assert listed(operator, state="completed") == [operation().key]


@pytest.fixture
def send():
    function = once("statement.send", key=lambda: "march", mode="reservation")(lambda: fail())
    with pytest.raises(TimeoutError):
        function()
    return function


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("", "required"),
        ("sent", "line 1, column 1"),
        ("NaN", "cannot be stored"),
        ("[" * 100_000, "cannot be stored"),
        ('{"$type": "decimal", "value": "x"}', "cannot be stored"),
        ('{"$type": "uuid", "value": 1}', "cannot be stored"),
        ('{"$type": "set"}', "cannot be stored"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_result_is_explained(operator, send, result, message):
    assert message in complete(operator, url(send.record(), "complete"), result)
    assert Reservation.objects.indeterminate().count() == 1


def test_a_function_is_completed_shown_and_erased(operator, send):
    assert "statement.send" in text(operator.get(RESERVATIONS))
    page = complete(operator, url(send.record(), "complete"), "null")
    assert (send(), "<pre>null</pre>" in page, "Status" in page) == (None, True, False)
    entry = Reconciliation.objects.get()
    assert "<pre>null</pre>" in text(operator.get(f"{AUDIT}{entry.pk}/change/"))
    erasing = choose(operator, send.record(), "Erase the result")
    assert "It was erased." in text(operator.post(erasing, {"note": "x"}, follow=True))


def test_a_step_is_erased_only_with_its_completed_operation(operator):
    attempt = stopped(checkout(fail))
    reconciliation.complete(step("mail"), result="sent", note="x")
    reconciliation.release(operation(), note="x")
    Reconciliation.objects.update(notes={"a": 1})
    of_step, of_operation = Reconciliation.objects.order_by("created_at", "id")
    assert "until its operation is erased" in text(operator.get(f"{AUDIT}{of_step.pk}/erase/"))
    assert "has not completed" in text(operator.get(f"{AUDIT}{of_operation.pk}/erase/"))
    attempt()
    assert "Erase the" not in text(operator.get(url(step("mail"))))
    assert "finished steps go too" in text(operator.get(url(operation(), "erase")))
    operator.post(url(operation(), "erase"), {"note": "x"})
    assert (step("mail").response_body, step("mail").notes) == (None, {})


def test_the_entry_of_an_erased_user_is_about_no_operation(operator, alice):
    reconciliation.erase_user(alice.user, note="Ticket 9")
    page = text(operator.get(f"{AUDIT}{Reconciliation.objects.get().pk}/change/"))
    assert [word in page for word in ("Ticket 9", "The call", "was released")] == [
        True,
        False,
        False,
    ]
