"""Releasing and completing."""

import re

import pytest
from django.contrib.auth.models import User

from django_idempotency import reconciliation
from django_idempotency.models import Reconciliation, Record, Reservation
from tests.support.api import KEY, let_time_pass, replayed
from tests.support.concurrency import at_once, held_in_handler
from tests.support.console import (
    AUDIT,
    COMPLETION,
    RELEASE,
    VIEW,
    link,
    staff,
    submit_ticks,
    text,
    ticks,
    url,
)


def test_releasing_needs_a_note(make_stuck, operator, alice):
    stuck = make_stuck()
    assert "happened twice" in text(operator.get(RELEASE, {"id": stuck.command_id}))
    assert "required" in text(operator.post(RELEASE, {"id": stuck.command_id, "note": " "}))
    assert Reservation.objects.exists()
    done = operator.post(RELEASE, {"id": stuck.command_id, "note": "not paid"}, follow=True)
    assert f"Released {KEY}. The next retry will run the work again." in text(done)
    assert alice.post().status_code == 201
    assert "another attempt" in text(operator.get(url(Reservation.objects.get())))
    User.objects.get(username="olga").delete()
    assert "olga" in text(staff("auditor", *VIEW).get(AUDIT))


def test_releasing_several_needs_the_tick_if_one_is_abandoned(one_of_each, operator):
    form = {"id": ticks(operator, state="all"), "note": "not paid"}
    page = submit_ticks(operator, form["id"])
    assert {each["row"].key for each in page.context["subjects"]} == {"abandoned", "indeterminate"}
    assert list(operator.post(RELEASE, form).context["form"].errors) == ["worker_stopped"]
    assert not Reconciliation.objects.exists()
    done = operator.post(RELEASE, {**form, "worker_stopped": "on"}, follow=True)
    assert "Released 2 keys" in text(done)
    assert Reservation.objects.running().exists()


def test_a_stale_tick_leaves_the_newer_attempt_alone(make_stuck, operator):
    first, other = make_stuck(), make_stuck("other")
    ticked = ticks(operator)
    reconciliation.release(first, note="not paid", by="sam")
    make_stuck()
    make_stuck("never shown")
    page = submit_ticks(operator, ticked, select_across=1)
    [tick] = page.context["ids"]
    assert tick.startswith(str(other.command_id))
    assert "sam already settled" in text(page)


def test_a_tick_that_names_only_a_key_is_refused(make_stuck, operator):
    page = submit_ticks(operator, [make_stuck().pk])
    assert "Nothing was changed" in text(page)
    assert "subjects" not in page.context


def test_completing(make_stuck, operator, alice):
    address = url(make_stuck(), "complete")
    assert "never happened" in text(operator.get(address))
    form = {**COMPLETION, "headers": "Location: /payouts/7/\r\n\r\nETag:x\r\n"}
    assert "(olga)" in text(operator.post(address, form, follow=True))
    retry = alice.post()
    assert (retry.content, retry["Location"], retry["ETag"]) == (b'{"id": 7}', "/payouts/7/", "x")
    assert replayed(retry)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("body", "{'id': 7}", "not valid JSON"),
        ("headers", "Location: /a\r\n/b", "Line 2 is not"),
        ("headers", "Location: /a\r\n  folded: b", "cannot hold a line break"),
        ("headers", "A: 1\r\na: 2", "repeats a header"),
        ("headers", "Set-Cookie: a=b", "not a header that can be stored"),
        ("headers", "Keep-Alive: timeout=5", "not a header that can be stored"),
        ("headers", "Content-Encoding: gzip", "not compressed"),
        ("headers", "Content-Type: text/plain", "two content types"),
        ("content_type", "application/jsn", "Did you mean application/json"),
        ("content_type", "json", "not a content type"),
        ("body", '{"fee": NaN}', "JSON has no NaN"),
        ("status", 99, "99 is not the status"),
        ("status", 503, "A 5xx"),
        ("note", "", "required"),
    ],
)
def test_a_bad_completion_is_explained_at_its_field(make_stuck, operator, field, value, cause):
    page = operator.post(url(make_stuck(), "complete"), {**COMPLETION, field: value})
    assert cause in page.context["form"].errors[field][0]
    assert Reservation.objects.indeterminate().exists()


def test_an_old_tab_changes_nothing_once_the_key_has_stuck_again(make_stuck, operator):
    stuck = make_stuck()
    form = {"id": stuck.command_id, **COMPLETION}
    operator.post(RELEASE, form)
    next_attempt = make_stuck()
    for address in (RELEASE, url(stuck, "complete")):
        page = operator.post(address, form, follow=True)
        assert str(list(page.context["messages"])[-1]).startswith("Nothing was changed: olga")
    assert Reservation.objects.indeterminate().get().command_id == next_attempt.command_id


def test_rows_that_were_settled_meanwhile_are_named(make_stuck, operator, serve, alice):
    by_sam, waiting = make_stuck("by sam"), [make_stuck("a"), make_stuck("b")]
    with held_in_handler(serve(), lambda: alice.post(key="slow")):
        let_time_pass(minutes=6)
        ticked = ticks(operator)
    reconciliation.complete(by_sam, status=204, note="paid", by="sam")
    reconciliation.erase_response(by_sam, note="asked", by="eve")
    page = text(submit_ticks(operator, ticked))
    first_reason = "(sam already settled by sam|the worker of slow finished by itself)"
    assert re.search(f"2 were left out. The first: {first_reason}", page)
    assert "You are releasing 2 reservations" in page
    assert page.count("pay_77") == 2
    reconciliation.release(waiting[0], note="not paid", by="sam")
    page = text(operator.post(RELEASE, {"id": ticked[1:3], "note": "not paid"}, follow=True))
    assert "Released b." in page
    assert "Left out: sam already settled a (released)" in page


def test_a_worker_that_reported_back_since_the_page_was_shown(make_stuck, operator):
    stuck = make_stuck()
    Record.objects.update(state="running")
    let_time_pass(minutes=6)
    address = link(operator.get(url(stuck)), "It did not happen")
    (attempt,) = re.findall(r'name="id" value="([^"]+)"', text(operator.get(address)))
    Record.objects.update(state="indeterminate")
    form = {"id": attempt, "note": "not paid", "worker_stopped": "on"}
    assert "changed since you saw it" in text(operator.post(address, form, follow=True))
    assert Reservation.objects.exists()


@pytest.mark.parametrize("page", ["release", "complete"])
def test_a_double_click_settles_once(make_stuck, operator, page):
    stuck, second = make_stuck(), type(operator)()
    second.force_login(User.objects.get(username="olga"))
    address = RELEASE if page == "release" else url(stuck, "complete")

    def click(browser):
        return text(browser.post(address, {"id": stuck.command_id, **COMPLETION}, follow=True))

    answers = at_once(lambda: click(operator), lambda: click(second))
    assert sorted("olga already settled" in each for each in answers) == [False, True]
    assert Reconciliation.objects.count() == 1


def test_a_form_lost_with_its_session_is_reported(make_stuck, client):
    login = client.post(RELEASE, {"id": make_stuck().command_id, "note": "x"}, follow=True)
    assert "Your session had ended, so nothing was changed" in text(login)
    assert Reservation.objects.exists()


def test_a_response_is_saved_only_as_it_was_previewed(make_stuck, operator, alice):
    def previewed(page):
        return re.search(r'name="previewed" value="(\w*)"', text(page))[1]

    address = url(make_stuck(), "complete")
    page = operator.get(address)
    assert "pay_77" in text(page)
    for body in ('{"id": 7}', '{"id": 8}'):
        page = operator.post(address, {**COMPLETION, "body": body, "previewed": previewed(page)})
        assert f"<pre>{{\n  {body[1:-1]}\n}}</pre>" in text(page)
        assert Reservation.objects.indeterminate().exists()
    operator.post(address, {**COMPLETION, "body": body, "previewed": previewed(page)})
    assert alice.post(key=KEY).json() == {"id": 8}


@pytest.mark.parametrize("meant", [{"no_body": "on"}, {"status": 204}])
def test_an_empty_body_has_to_be_meant(make_stuck, operator, alice, meant):
    address, form = url(make_stuck(), "complete"), {**COMPLETION, "body": ""}
    assert list(operator.post(address, form).context["form"].errors) == ["no_body"]
    operator.post(address, {**form, **meant})
    retry = alice.post()
    assert (replayed(retry), retry.content) == (True, b"")


def test_a_line_break_in_a_note_counts_once(make_stuck, operator):
    operator.post(RELEASE, {"id": make_stuck().command_id, "note": "x\r\n" * 999 + "xx"})
    assert len(Reconciliation.objects.get().note) == 2000
