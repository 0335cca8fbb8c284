"""What a client is told is true, and nothing is undone or stored in silence."""

from contextlib import suppress

import pytest
from django import forms
from django.core.exceptions import ImproperlyConfigured
from django.db import IntegrityError, connection, transaction
from django.http import HttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client
from django.views.decorators.debug import sensitive_post_parameters
from ninja import Schema
from rest_framework import serializers
from rest_framework.decorators import action
from rest_framework.generics import GenericAPIView
from rest_framework.response import Response

from django_idempotency import exceptions, idempotent, once, presets
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import (
    KEY,
    OTHER_KEY,
    Caller,
    Entries,
    Handler,
    create,
    refusal,
    replayed,
    returning,
    write_then,
)
from tests.support.concurrency import PATIENCE, in_thread
from tests.support.encryption import stored
from tests.support.ninja import new_api, view_of

CARD = "4242424242424242"


# A receipt that returns a 4xx


@pytest.mark.parametrize("key", [KEY, None])
def test_a_wrong_pin_is_not_forgotten_in_silence(adapter, key, serve, alice):
    serve(write_then(returning(400)), mode="receipt")
    error = alice.post(key=key).exc_info[1]
    assert isinstance(error, ImproperlyConfigured)
    assert "commit_client_errors=True" in str(error)
    assert "commit_client_errors=False" in str(error)
    assert not Entry.objects.exists()


@pytest.mark.parametrize(("choice", "kept"), [(True, 1), (False, 0)])
def test_the_project_chooses(choice, kept, atomic_requests, serve, alice):
    serve(write_then(returning(400)), mode="receipt", commit_client_errors=choice)
    assert alice.post().status_code == 400
    assert Entry.objects.count() == kept


def test_mucanda_has_chosen():
    assert presets.MUCANDA.commit_client_errors is False


def raw(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


def undone_by_its_block():
    with suppress(IntegrityError), transaction.atomic():
        Entry.objects.create()
        Entry.objects.create(amount=None)


def before_an_undone_block():
    Entry.objects.create()
    undone_by_its_block()


def marked_for_rollback():
    Entry.objects.create()
    transaction.set_rollback(True)


@pytest.mark.parametrize(
    ("work", "would_last"),
    [
        (Entry.objects.count, False),
        (lambda: list(Entry.objects.select_for_update()), False),
        (lambda: Entry.objects.filter(amount=7).update(amount=8), False),
        (undone_by_its_block, False),
        (marked_for_rollback, False),
        (lambda: Entry.objects.update(amount=8), True),
        (lambda: Entry.objects.all().delete(), True),
        (transaction.atomic(Entry.objects.create), True),
        (before_an_undone_block, True),
        (lambda: raw("/* a hint */\n update app_entry set amount = 8"), True),
    ],
)
def test_only_a_write_that_would_have_lasted_counts(
    work, would_last, atomic_requests, serve, alice
):
    def act(request):
        work()
        return Response(status=409)

    Entry.objects.create()
    serve(act, mode="receipt")
    assert alice.post().status_code == (500 if would_last else 409)
    assert not Record.objects.exists()


def test_a_write_that_begins_with_a_query_counts(postgresql, serve, alice):
    def act(request):
        raw("WITH changed AS (UPDATE app_entry SET amount = 8 RETURNING 1) SELECT * FROM changed")
        return Response(status=409)

    Entry.objects.create()
    serve(act, mode="receipt")
    assert alice.post().status_code == 500


# A page that repeats a secret


class CardForm(forms.Form):
    number = forms.CharField()
    cvv = forms.CharField(required=False)
    holder = forms.CharField()


def show_form(request):
    template = engines["django"].from_string("{{ form }}")
    return TemplateResponse(request, template, {"form": CardForm(request.POST)})


def post_form(**fields):
    browser = Client()
    browser.cookies["csrftoken"] = "c" * 32
    return browser.post("/x/", {"idempotency_key": KEY, "csrfmiddlewaretoken": "c" * 32, **fields})


@pytest.mark.parametrize(
    ("marking", "cvv"),
    [
        (lambda view: view, "737"),
        (lambda view: view, " 7'3<7 "),
        (sensitive_post_parameters("number"), ""),
        (sensitive_post_parameters(), ""),
    ],
)
def test_an_invalid_form_that_repeats_a_secret_is_not_stored(mount, marking, cvv):
    handler = Handler(show_form)
    mount(marking(idempotent(presets.FORM)(lambda request: handler(request))))
    assert CARD.encode() in post_form(number=CARD, cvv=cvv).content
    assert CARD not in stored()
    assert post_form(number=CARD, cvv=cvv).status_code == 410
    assert handler.runs == 1


def test_a_page_that_repeats_no_secret_replays(mount):
    mount(idempotent(presets.FORM)(lambda request: HttpResponse("<p>Order 17370</p>")))
    post_form(number=CARD, cvv="737")
    assert replayed(post_form(number=CARD, cvv="737"))


# An object that has left its queryset


@pytest.fixture
def open_orders(mount):
    def make(policy, act):
        class Orders(Entries):
            queryset = Entry.objects.filter(archived=False)

            @action(detail=True, methods=["post"])
            def pay(self, request, pk):
                self.get_object()
                return act(request)

        mount(idempotent(policy)(Orders))
        return f"/x/{Entry.objects.create().pk}/pay/"

    return make


def test_a_paid_order_that_a_worker_has_closed_is_no_404(mode, policy, open_orders, alice):
    path = open_orders(policy, returning(202, {"card": CARD}))
    alice.post(path=path)
    Entry.objects.update(archived=True)
    retry = alice.post(path=path)
    assert refusal(retry) == (410, "response_gone")
    assert "202" in retry.json()["detail"]
    assert CARD not in retry.text
    assert alice.post(path=path, key=OTHER_KEY).status_code == 404


def test_an_interrupted_operation_whose_object_has_left_is_no_404(open_orders, alice):
    path = open_orders(presets.RESUMABLE, write_then(TimeoutError()))
    alice.post(path=path)
    Entry.objects.update(archived=True)
    assert refusal(alice.post(path=path)) == (503, "indeterminate")


# A field named meta


class WithMeta(serializers.Serializer):
    meta = serializers.JSONField(required=False)


@pytest.mark.parametrize(
    ("make_data", "body"),
    [
        (lambda: WithMeta({"meta": {"colour": "red"}}).data, {"meta": {"colour": "red"}}),
        (lambda: WithMeta({}).data, {}),
        (lambda: {**WithMeta({"meta": {}}).data, "id": 1}, {"meta": {}, "id": 1}),
    ],
)
def test_a_serializers_meta_is_the_users_data(mount, alice, make_data, body):
    members = {"serializer_class": WithMeta, "post": lambda self, request: Response(make_data())}
    mount(idempotent(presets.RECEIPT)(type("V", (GenericAPIView,), members)))
    for response in (alice.post(), alice.post()):
        assert response.json() == body
        assert response["Command-Id"] == str(Record.objects.get().command_id)


def test_a_ninja_schemas_meta_is_the_users_data(mount):
    class Product(Schema):
        meta: dict

    api = new_api()
    api.post("", response=Product)(idempotent(presets.RECEIPT)(lambda request: {"meta": {}}))
    mount(view_of(api))
    assert Caller().post().json() == {"meta": {}}


def test_the_projects_own_command_id_is_not_overwritten(adapter, serve, alice):
    serve(lambda request: Response({"meta": {"command_id": "theirs"}}), mode="receipt")
    for response in (alice.post(), alice.post()):
        assert response.json() == {"meta": {"command_id": "theirs"}}


# Policies and inner calls


def test_a_resumable_method_of_a_receipt_class(mount, alice):
    @mount
    @idempotent(presets.RECEIPT)
    class Orders(Entries):
        @idempotent(mode="resumable")
        def create(self, request):
            return create(request)

    alice.post()
    assert replayed(alice.post())
    assert Record.objects.get().mode == "resumable"
    assert refusal(alice.post(key="no UUID")) == (400, "key_invalid")


@pytest.mark.parametrize("error", [exceptions.InProgress, exceptions.Unavailable])
def test_an_inner_retryable_asks_for_a_retry(adapter, mode, error, serve, alice):
    handler = serve(write_then(error("An item is being handled.")))
    response = alice.post()
    handler.act = create
    if mode == "reservation":  # No retry would run, since it may have paid already.
        assert response.status_code == 500
    else:
        assert refusal(response) == (503, "unavailable")
        assert response["Retry-After"] == "2"
        assert alice.post().status_code == 201


def test_two_overlapping_batches(postgresql, serve, alice):
    @once("item", key=lambda item: item, mode="receipt")
    def handle(item):
        Entry.objects.create(amount=item)

    def act(request):
        for item in request.data:
            handle(item)
        if request.data == [1, 2]:
            overlapping.append(in_thread(alice.post, [2, 3], key=OTHER_KEY).result(PATIENCE))
        return Response()

    overlapping = []
    serve(act, mode="receipt")
    assert alice.post([1, 2]).status_code == 200
    assert refusal(overlapping[0]) == (503, "unavailable")
    assert alice.post([2, 3], key=OTHER_KEY).status_code == 200
    assert sorted(Entry.objects.values_list("amount", flat=True)) == [1, 2, 3]
