"""Releasing and completing."""

import pytest
from django.contrib.auth.models import User

from django_idempotency import reconciliation
from django_idempotency.models import Reconciliation, Reservation
from tests.support.api import replayed
from tests.support.console import (
    AUDIT,
    COMPLETION,
    EVERYTHING,
    RELEASE,
    VIEW,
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
    assert "Released 1 reservation" in text(done)
    assert alice.post().status_code == 201
    assert "an earlier attempt" in text(operator.get(url(Reservation.objects.get())))
    User.objects.get(username="olga").delete()
    assert "olga" in text(staff("auditor", *VIEW).get(AUDIT))


def test_releasing_several_needs_the_tick_if_one_is_abandoned(one_of_each, operator):
    chosen = [one_of_each[key] for key in ("abandoned", "indeterminate", "running")]
    page = submit_ticks(operator, ticks(operator, state="all"))
    assert {each.key for each in page.context["operations"]} == {"abandoned", "indeterminate"}
    form = {"id": [each.command_id for each in chosen], "note": "not paid"}
    assert list(operator.post(RELEASE, form).context["form"].errors) == ["worker_stopped"]
    assert not Reconciliation.objects.exists()
    done = operator.post(RELEASE, {**form, "worker_stopped": "on"}, follow=True)
    assert "Released 2 reservations" in text(done)
    assert Reservation.objects.running().exists()


@pytest.mark.parametrize("select_all", [0, 1])
def test_a_stale_tick_leaves_the_newer_attempt_alone(make_stuck, operator, select_all):
    first, other = make_stuck(), make_stuck("other")
    ticked = ticks(operator)
    reconciliation.release(first, note="not paid", by="sam")
    make_stuck()
    make_stuck("never shown")
    page = submit_ticks(operator, ticked, select_across=select_all)
    assert [each.command_id for each in page.context["operations"]] == [other.command_id]
    assert "sam already settled" in text(page)
    assert ("Only the rows that you were shown" in text(page)) == bool(select_all)


def test_a_tick_that_names_only_a_key_is_refused(make_stuck, operator):
    page = submit_ticks(operator, [make_stuck().pk])
    assert "Nothing was changed" in text(page)
    assert "operations" not in page.context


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


@pytest.mark.parametrize("loser_tries", ["release", "complete"])
def test_the_slower_operator_is_told_who_won(make_stuck, operator, loser_tries):
    stuck = make_stuck()
    operator.post(RELEASE, {"id": stuck.command_id, "note": "not paid"})
    next_attempt = make_stuck()
    address = RELEASE if loser_tries == "release" else url(stuck, "complete")
    page = staff("sam", *EVERYTHING).post(
        address, {"id": stuck.command_id, **COMPLETION}, follow=True
    )
    assert "Nothing was changed: olga already settled" in text(page)
    assert Reservation.objects.indeterminate().get().command_id == next_attempt.command_id
