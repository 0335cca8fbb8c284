"""What a replay holds, and who may have it."""

import json

import pytest
from django.db import transaction
from django.http import HttpResponse
from rest_framework.decorators import action
from rest_framework.exceptions import PermissionDenied
from rest_framework.permissions import BasePermission, IsAuthenticated
from rest_framework.renderers import AdminRenderer, BrowsableAPIRenderer, JSONRenderer
from rest_framework.response import Response
from rest_framework.views import APIView
from rest_framework.viewsets import GenericViewSet

from django_idempotency import idempotent, reconciliation
from django_idempotency.models import Record
from tests.app.models import Entry
from tests.support.api import Entries, create, replayed, write_then

pytestmark = pytest.mark.usefixtures("atomic_requests")


def test_envelopes_are_put_on_once(mode, serve, alice):
    class Enveloping(JSONRenderer):
        def render(self, data, *args):
            return super().render({"rendered": data}, *args)

    def finalize_response(self, request, response, **kwargs):
        response.data = {"finalised": response.data}
        return APIView.finalize_response(self, request, response, **kwargs)

    view = {"renderer_classes": [Enveloping], "finalize_response": finalize_response}
    serve(lambda request: Response(1), view=view)
    for response in (alice.post(), alice.post()):
        body = response.json()
        assert (body.pop("meta", None) is not None) == (mode == "receipt")
        assert body == {"rendered": {"finalised": 1}}
    assert alice.post({"amount": 99}).json()["rendered"]["finalised"]["code"]


def test_response_data_works_in_tests(mode, serve, alice):
    serve()
    first, second = alice.post(), alice.post()
    assert first.data == second.data == {"id": Entry.objects.get().pk}


@pytest.mark.parametrize(
    ("renderer", "page_status"), [(BrowsableAPIRenderer, 201), (AdminRenderer, 303)]
)
def test_a_browser_gets_its_page_and_the_data_is_stored(
    mode, policy, mount, alice, renderer, page_status
):
    @mount
    @idempotent(policy)
    class View(Entries):
        renderer_classes = [renderer, JSONRenderer]

        def get_success_headers(self, data):
            return {"Location": "/x/new/"}

    page = alice.post(headers={"Accept": "text/html"})
    assert (page.status_code, page["Content-Type"]) == (page_status, "text/html; charset=utf-8")
    assert (b"csrfToken" in page.content) == (page_status == 201)
    retry = alice.post(headers={"Accept": "application/json"})
    assert (retry.status_code, replayed(retry), retry["Location"]) == (201, True, "/x/new/")
    assert retry.json()["id"] == Entry.objects.get().pk
    assert ("meta" in retry.json()) == ("Command-Id" in page) == (mode == "receipt")
    assert bytes(Record.objects.get().response_body) == retry.content


@pytest.mark.parametrize(
    "renderers", [[BrowsableAPIRenderer], [JSONRenderer, BrowsableAPIRenderer]]
)
@pytest.mark.parametrize(
    ("ending", "status", "body"),
    [
        (lambda request: Response(status=204), 204, b""),
        (PermissionDenied("no"), 403, b'{"detail":"no"}'),
    ],
)
def test_no_page_is_stored_for_an_empty_answer_or_an_error(
    serve, alice, renderers, ending, status, body
):
    serve(write_then(ending), view={"renderer_classes": renderers})
    assert b"<html" in alice.post(headers={"Accept": "text/html"}).content
    retry = alice.post()
    assert (retry.status_code, retry.content, replayed(retry)) == (status, body, True)
    assert retry.get("Content-Type") == ("application/json" if body else None)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{}", '{"meta":{"command_id":"ID"}}'),
        ('{"n": 1.10, "e": 1E400}\n', '{"n": 1.10, "e": 1E400,"meta":{"command_id":"ID"}}\n'),
        ('{"meta": {"n": 0.10}, "z": "é}"}', '{"meta": {"n": 0.10,"command_id":"ID"}, "z": "é}"}'),
        (
            '{"a": {"meta": 1}, "m\\u0065ta": {}}',
            '{"a": {"meta": 1}, "m\\u0065ta": {"command_id":"ID"}}',
        ),
        ('{"meta": {"command_id": 1, "b": 2}}', '{"meta": {"command_id": 1, "b": 2}}'),
        ('{"meta": null}', '{"meta": null}'),
        ('[{"a": 1}]', '[{"a": 1}]'),
        ("{not json}", "{not json}"),
    ],
)
def test_a_receipt_adds_its_id_and_changes_nothing_else(serve, alice, body, expected):
    headers = {"Content-Type": "application/json", "Content-Length": len(body.encode())}
    serve(lambda request: HttpResponse(body, headers=headers), mode="receipt")
    first, second = alice.post(), alice.post()
    command_id = str(Record.objects.get().command_id)
    assert first.content == second.content == expected.replace("ID", command_id).encode()
    assert first["Command-Id"] == second["Command-Id"] == command_id
    assert int(first["Content-Length"]) == len(first.content)


def test_json_under_another_media_type_is_left_alone(serve, alice):
    serve(lambda request: HttpResponse("{}", content_type="text/plain"), mode="receipt")
    assert json.loads(alice.post().content) == {}


class IsOwner(BasePermission):
    def has_object_permission(self, request, view, entry):
        return entry.owner == request.user.username


@pytest.fixture
def owned(policy, mount):
    @mount
    @idempotent(policy)
    class View(Entries):
        queryset = Entry.objects.filter(archived=False).select_for_update()
        permission_classes = [IsAuthenticated, IsOwner]

        def get_object(self):
            if not hasattr(self, "cached"):
                with transaction.atomic():
                    self.cached = super().get_object()
            return self.cached

        @action(detail=True, methods=["post"])
        def archive(self, request, pk):
            return Response(Entry.objects.filter(pk=self.get_object().pk).update(archived=True))

        @action(detail=True, methods=["post"])
        def give_away(self, request, pk):
            return Response(Entry.objects.filter(pk=self.get_object().pk).update(owner="bob"))

    return f"/x/{Entry.objects.create(owner='alice').pk}/"


@pytest.mark.parametrize(("loss", "status"), [({"owner": "bob"}, 403), ({"archived": True}, 410)])
def test_a_caller_who_lost_access_gets_no_replay(mode, owned, alice, loss, status):
    assert alice.send("PATCH", owned).status_code == 200
    Entry.objects.update(**loss)
    assert alice.send("PATCH", owned).status_code == status
    Entry.objects.update(owner="alice", archived=False)
    assert replayed(alice.send("PATCH", owned))


def test_a_revoked_token_gets_no_replay(mode, owned, alice):
    alice.send("PATCH", owned)
    alice.token.delete()
    assert (alice.send("PATCH", owned).status_code, Record.objects.count()) == (401, 1)


def test_access_is_checked_before_a_gone_response_is_admitted(mode, owned, alice):
    alice.send("PATCH", owned)
    reconciliation.erase_response(Record.objects.get(), note="asked")
    Entry.objects.update(owner="bob")
    assert alice.send("PATCH", owned).status_code == 403


@pytest.mark.parametrize(
    ("method", "suffix", "status"),
    [("DELETE", "", 204), ("POST", "archive/", 200), ("POST", "give_away/", 200)],
)
def test_an_operation_that_hid_its_object_still_replays(mode, owned, alice, method, suffix, status):
    first, second = alice.send(method, owned + suffix), alice.send(method, owned + suffix)
    assert (first.status_code, second.status_code, replayed(second)) == (status, status, True)


def test_get_object_may_lock_its_row(mode, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(Entries):
        queryset = Entry.objects.select_for_update()
        update = transaction.atomic(Entries.update)

    path = f"/x/{Entry.objects.create().pk}/"
    assert [replayed(alice.send("PUT", path)) for _ in range(2)] == [False, True]


def test_a_detail_route_without_a_queryset_replays(mode, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(GenericViewSet):
        def update(self, request, pk):
            return create(request)

    assert [replayed(alice.send("PUT", "/x/1/")) for _ in range(2)] == [False, True]


def test_authorize_replay_replaces_the_rule(mode, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(Entries):
        def authorize_replay(self, request):
            if request.headers.get("X-Locked-Out"):
                raise PermissionDenied

    path = f"/x/{Entry.objects.create().pk}/"
    locked_out = {"X-Locked-Out": "1"}
    assert alice.send("PATCH", path, headers=locked_out).status_code == 200
    Entry.objects.all().delete()
    assert alice.send("PATCH", path, headers=locked_out).status_code == 403
    assert replayed(alice.send("PATCH", path))


def test_looking_for_the_object_writes_nothing(mode, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(Entries):
        def get_object(self):
            return Entry.objects.get_or_create(owner="alice")[0]

    assert [replayed(alice.send("DELETE", "/x/mine/")) for _ in range(2)] == [False, True]
    assert not Entry.objects.exists()


def test_a_delete_replays_though_its_object_was_cached_on_the_request(mode, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(Entries):
        def get_object(self):
            if not hasattr(self.request, "entry"):
                self.request.entry = super().get_object()
            return self.request.entry

    path = f"/x/{Entry.objects.create().pk}/"
    assert [replayed(alice.send("DELETE", path)) for _ in range(2)] == [False, True]


def test_a_handler_that_rewrites_the_look_up_replays(mode, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(Entries):
        def update(self, request, **kwargs):
            self.kwargs["pk"] = Entry.objects.get().pk
            return super().update(request, **kwargs)

    Entry.objects.create()
    assert [replayed(alice.send("PUT", "/x/me/")) for _ in range(2)] == [False, True]


def test_access_that_depends_on_the_body_is_checked_again(mode, policy, mount, alice):
    @mount
    @idempotent(policy)
    class View(Entries):
        def get_queryset(self):
            return Entry.objects.filter(owner=self.request.data["owner"])

    path = f"/x/{Entry.objects.create(owner='alice').pk}/"
    assert alice.send("PATCH", path, {"owner": "alice"}).status_code == 200
    Entry.objects.update(owner="bob")
    assert alice.send("PATCH", path, {"owner": "alice"}).status_code == 410


def test_a_delete_replays_though_the_project_has_its_own_not_found(mode, policy, mount, alice):
    @mount
    @idempotent(policy, client_errors=(LookupError,))
    class View(Entries):
        def get_object(self):
            return {str(entry.pk): entry for entry in Entry.objects.all()}[self.kwargs["pk"]]

    path = f"/x/{Entry.objects.create().pk}/"
    assert [replayed(alice.send("DELETE", path)) for _ in range(2)] == [False, True]
