"""What is particular to django-ninja. The contract suite has what it shares with the others."""

from __future__ import annotations

from datetime import timedelta
from functools import wraps

import pytest
from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import AnonymousUser
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import transaction
from django.test import Client
from ninja import Form, Header, Router, Schema, testing
from ninja.decorators import decorate_view
from ninja.errors import HttpError, ValidationError
from ninja.operation import Operation
from pydantic import field_validator
from rest_framework.authtoken.models import Token

from django_idempotency import idempotency_exempt, idempotent, presets, scopes
from django_idempotency._views.checks import check_views
from django_idempotency.models import Record
from example_project.ledger.models import Account
from tests import urls
from tests.app.models import Entry
from tests.contract.adapters import user_of
from tests.support.api import KEY, Caller, refusal, replayed
from tests.support.ninja import new_api, view_of


class EntryIn(Schema):
    amount: int


class FirstEntryIn(EntryIn):
    @field_validator("amount")
    @classmethod
    def is_new(cls, amount):
        if Entry.objects.filter(amount=amount).exists():
            raise ValueError("There is one already.")
        return amount


class EntryOut(Schema):
    id: int
    amount: int


class Problem(Schema):
    why: str


def create(request, payload: EntryIn):
    return Entry.objects.create(amount=payload.amount)


async def acreate(request, payload: EntryIn):
    return await Entry.objects.acreate(amount=payload.amount)


either = pytest.mark.parametrize("function", [create, acreate])


@pytest.fixture
def api():
    return new_api(auth=user_of)


@pytest.fixture
def route(api, mount):
    def add(function, **options):
        if iscoroutinefunction(function) and "auth" not in options:
            options["auth"] = as_async(user_of)
        api.post("", **{"response": {201: EntryOut}, **options})(function)
        return mount(view_of(api))

    return add


def as_async(function):
    async def call(request):
        return await sync_to_async(function)(request)

    return call


def problems():
    return [message.id.rpartition(".")[2] for message in check_views()]


def failing(caller):
    return Caller(caller.headers["Authorization"], raise_request_exception=True)


@either
def test_an_operation_replays(mode, policy, route, alice, function):
    route(idempotent(policy)(function))
    first, second = alice.post(), alice.post()
    assert (first.status_code, first.json()["id"]) == (201, Entry.objects.get().pk)
    assert (replayed(second), second.content) == (True, first.content)
    assert (Record.objects.get().actor, problems()) == ("alice", [])


@either
def test_a_response_that_fails_its_schema_rolls_back(route, alice, function):
    route(idempotent(presets.RECEIPT)(function), response={201: Problem})
    assert alice.post().status_code == 500
    assert (Entry.objects.count(), Record.objects.count()) == (0, 0)


@either
def test_an_invalid_request_is_a_client_error(mode, policy, route, alice, function):
    route(idempotent(policy, required=True)(function))
    assert refusal(alice.post({"amount": "x"}, key=None)) == (400, "key_required")
    first, second = alice.post({"amount": "x"}), alice.post({"amount": "x"})
    assert (first.status_code, second.status_code) == (422, 422)
    assert (replayed(second), "X-Request-Id" in first) == (mode == "reservation", True)


@pytest.mark.parametrize(
    ("error", "state"),
    [
        (ValidationError([]), "completed"),
        (HttpError(402, "no funds"), "completed"),
        (HttpError(503, "the bank is down"), "indeterminate"),
        (KeyError(), "indeterminate"),
    ],
)
def test_the_error_decides_and_not_the_status_it_is_given(api, route, alice, error, state):
    def fail(request):
        raise error

    api.add_exception_handler(
        KeyError, lambda request, _: api.create_response(request, "", status=400)
    )
    route(idempotent(fail))
    assert alice.post().status_code == getattr(
        error, "status_code", 400 if state != "completed" else 422
    )
    assert Record.objects.get().state == state


def test_an_exception_handler_cannot_hide_a_failed_hook(api, route, alice):
    def operation(request):
        transaction.on_commit(lambda: {}["x"])
        return Entry.objects.create()

    api.add_exception_handler(
        KeyError, lambda request, _: api.create_response(request, "", status=400)
    )
    route(idempotent(presets.RECEIPT)(operation))
    assert [alice.post().status_code for _ in range(2)] == [500, 201]


def test_a_traceback_is_never_stored(route, alice, settings):
    def deny(request):
        raise PermissionDenied

    settings.DEBUG = True
    route(idempotent(deny))
    assert [alice.post().status_code for _ in range(2)] == [403, 403]


def test_a_retry_is_not_validated_against_what_the_first_request_wrote(policy, mode, route, alice):
    def operation(request, payload: FirstEntryIn):
        return create(request, payload)

    route(idempotent(policy)(operation))
    assert [alice.post().status_code for _ in range(2)] == [201, 201]


@either
def test_a_decorator_above_runs_before_a_replay(mode, policy, route, alice, function):
    allowed = {10}

    def within_limit(operation):
        def check(payload):
            if payload.amount not in allowed:
                raise HttpError(403, "no")

        def checked(request, payload):
            return check(payload) or operation(request, payload=payload)

        async def achecked(request, payload):
            return check(payload) or await operation(request, payload=payload)

        return wraps(operation)(achecked if function is acreate else checked)

    route(within_limit(idempotent(policy)(function)))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    allowed.clear()
    assert (alice.post().status_code, Entry.objects.count()) == (403, 1)


def test_a_decorator_above_that_copies_attributes_by_hand_is_not_taken_for_ours(route, alice):
    protected, calls = idempotent(create), []

    def counted(request, **values):
        return calls.append(1) or protected(request, **values)

    vars(counted).update(vars(protected))
    route(counted)
    assert ([replayed(alice.post()) for _ in range(2)], calls) == ([False, True], [1, 1])


@pytest.mark.parametrize("position", ["above", "below"])
def test_decorate_view_stays_outside(route, alice, position):
    seen = []

    def watch(view):
        return lambda request, **kwargs: seen.append(view(request, **kwargs)) or seen[-1]

    def operation(request):
        return Entry.objects.create()

    outer, inner = decorate_view(watch), idempotent
    route(outer(inner(operation)) if position == "above" else inner(outer(operation)))
    alice.post(), alice.post()
    assert [*map(replayed, seen)] == [False, True]


def test_a_router_takes_its_auth_from_where_it_is_mounted(mount, alice):
    api, router = new_api(), Router()
    router.post("", response=EntryOut)(idempotent(create))
    api.add_router("", router, auth=user_of)
    mount(view_of(api))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert (Caller().post().status_code, Record.objects.get().actor) == (401, "alice")


@pytest.mark.parametrize("key", [KEY, None])
def test_an_operation_may_call_another(mode, policy, route, alice, key):
    inner = idempotent(policy)(create)

    def operation(request, payload: EntryIn):
        return {"id": inner(request, payload).pk, "amount": 0}

    route(idempotent(policy)(operation))
    assert [alice.post(key=key).status_code for _ in range(2)] == [201, 201]
    assert Entry.objects.count() == (1 if key else 2)


# Whose key it is


def test_a_user_has_the_scope_that_per_user_gives_under_drf(serve, route, alice, mount):
    serve(scope=scopes.per_user)
    alice.post()
    digest = Record.objects.get().digest
    Record.objects.all().delete()
    route(idempotent(create))
    alice.post()
    assert Record.objects.get().digest == digest


def test_the_session_does_not_name_the_caller(route, alice, new_caller):
    route(idempotent(create))
    browser = Client()
    browser.force_login(new_caller("carol").user)
    cookie = {"Cookie": f"sessionid={browser.cookies['sessionid'].value}"}
    assert not any(replayed(each.post(headers=cookie)) for each in (alice, new_caller("bob")))
    assert replayed(alice.post())


@pytest.mark.parametrize("scope", [None, scopes.per_user])
@pytest.mark.parametrize(
    "caller", [lambda: "s3cret", lambda: True, Token.objects.get, AnonymousUser]
)
def test_any_other_caller_needs_a_scope(route, alice, caller, scope):
    route(idempotent(scope=scope)(create), auth=lambda request: caller())
    with pytest.raises(ImproperlyConfigured, match="scope=") as raised:
        failing(alice).post()
    assert "s3cret" not in str(raised.value)
    assert not Entry.objects.exists()


def test_a_scope_can_name_any_caller(route, alice):
    route(idempotent(scope=lambda request: request.auth)(create), auth=lambda request: "s3cret")
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert "s3cret" not in str(Record.objects.values().get())


def test_without_auth_an_anonymous_key_must_be_a_uuid(route):
    route(idempotent(create), auth=None)
    assert refusal(Caller().post(key="1")) == (400, "key_invalid")
    assert [replayed(Caller().post()) for _ in range(2)] == [False, True]


# Placements


def test_above_ninjas_decorator_fails_at_import():
    with pytest.raises(ImproperlyConfigured, match=r"below @api\.post"):
        idempotent(Router().post("/")(lambda request: {}))
    with pytest.raises(ImproperlyConfigured, match=r"below @api\.post"):
        Router().post("/")(decorate_view(idempotent)(lambda request: {}))


def test_an_access_check_inside_fails_before_the_key_is_claimed(route, alice):
    route(idempotent(login_required(create)))
    with pytest.raises(ImproperlyConfigured, match="inside the protection"):
        failing(alice).post()
    assert (problems(), Record.objects.count()) == (["E018"], 0)


def test_a_generator_fails_at_import():
    def lines(request):
        yield "paid"

    with pytest.raises(ImproperlyConfigured, match="streams"):
        Router().post("/")(idempotent(lines))


def test_a_decorator_that_hides_ours_fails_the_request(route, alice):
    protected = idempotent(lambda request: Entry.objects.create())
    route(lambda request: protected(request))
    with pytest.raises(ImproperlyConfigured, match=r"functools\.wraps"):
        failing(alice).post()
    assert not Entry.objects.exists()


def test_a_missing_hook_fails_a_check_and_the_request(route, alice, monkeypatch):
    urls.urlpatterns.clear()  # The example's operation would be reported as well.
    with monkeypatch.context() as newer_ninja:
        newer_ninja.delattr(Operation, "_run_checks")
        route(idempotent(create))
        (message,) = check_views()
    assert (message.id, "_run_checks" in message.msg) == ("django_idempotency.E020", True)
    with pytest.raises(ImproperlyConfigured, match="not protected"):
        failing(alice).post()


def test_a_callback_that_ninja_never_calls_fails_a_check(route):
    protected = idempotent(create)
    del protected._ninja_contribute_to_operation
    route(protected)
    assert problems() == ["E021"]


@pytest.mark.parametrize(
    ("protect", "found"),
    [
        (idempotent(using="replica"), ["E013"]),
        (lambda function: transaction.atomic(idempotent(function)), ["E016"]),
        (idempotent(methods=["PUT"]), ["E026"]),
    ],
)
def test_the_policy_is_checked(route, protect, found):
    route(protect(create))
    assert problems() == found


def test_each_write_method_is_treated_as_it_is_marked(api, mount, alice):
    def new():
        return lambda request: Entry.objects.create().pk

    api.get("")(new())
    api.post("")(idempotent(presets.RECEIPT)(new()))
    api.put("")(idempotency_exempt(new()))
    idempotency_exempt(api.patch("")(new()))
    api.delete("")(new())
    mount(view_of(api))
    for method in ("GET", "PUT", "PATCH", "DELETE"):
        assert alice.send(method, "/x/").status_code == 200
    assert (Record.objects.count(), problems()) == (0, [])


@pytest.mark.django_db
def test_atomic_requests_inside_a_test_case(mode, policy, set_atomic_requests, route, alice):
    set_atomic_requests()
    route(idempotent(policy)(create))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert Entry.objects.count() == 1


def test_a_transaction_that_is_not_djangos_is_never_ended(set_atomic_requests, route, alice):
    set_atomic_requests()
    route(decorate_view(transaction.atomic)(idempotent(create)))
    with pytest.raises(ImproperlyConfigured, match="cannot end"):
        failing(alice).post()


# The document


def documented(api):
    return api.get_openapi_schema(path_prefix="")["paths"]["/"]["post"]


def test_the_document_shows_the_header_and_the_refusals(api, route):
    route(idempotent(presets.RECEIPT, retention=timedelta(days=2))(create))
    operation = documented(api)
    (key,) = operation["parameters"]
    assert (key["in"], key["name"], key["required"]) == ("header", "Idempotency-Key", True)
    assert "2 days" in key["description"]
    responses = operation["responses"]
    assert set(responses) == {201, 400, 409, 410, 503}
    assert "Idempotent-Replay" in responses[201]["headers"]
    assert responses[201]["content"]["application/json"]["schema"]["$ref"].endswith("/EntryOut")
    conflict = responses[409]["content"]["application/json"]
    assert set(conflict["schema"]["required"]) == {"detail", "code", "request_id"}
    assert list(conflict["examples"]) == ["idempotency_conflict"]


def test_the_document_keeps_what_the_project_declared(api, route):
    def operation(request, key: str = Header(alias="idempotency-key")):
        pass

    extra = {"responses": {409: {"description": "Ours"}}, "x-team": "payments"}
    route(idempotent(presets.RECEIPT)(operation), response={400: Problem}, openapi_extra=extra)
    operation = documented(api)
    assert [each["name"] for each in operation["parameters"]] == ["idempotency-key"]
    assert (operation["x-team"], operation["responses"][409]["description"]) == ("payments", "Ours")
    declared = operation["responses"][400]["content"]["application/json"]
    assert declared["schema"] == {"$ref": "#/components/schemas/Problem"}
    assert "idempotency_key_required" in declared["examples"]
    assert extra["responses"] == {409: {"description": "Ours"}}


# Clients


@pytest.mark.parametrize("kind", ["json", "form", "async"])
def test_ninjas_own_test_client(kind):
    def from_form(request, payload: Form[EntryIn]):
        return create(request, payload)

    router = Router()
    function = {"json": create, "form": from_form, "async": acreate}[kind]
    router.post("/", response=EntryOut)(idempotent(presets.RECEIPT)(function))

    def post(amount):
        options = {"data" if kind == "form" else "json": {"amount": amount}}
        return client.post("/", **options, headers={"Idempotency-Key": KEY})

    async def apost(amount):
        return await post(amount)

    client = (testing.TestAsyncClient if kind == "async" else testing.TestClient)(router)
    send = async_to_sync(apost) if kind == "async" else post
    if hasattr(client._build_request("POST", "/", {}, {}), "assert_called"):
        with pytest.raises(ImproperlyConfigured, match=r"django\.test\.Client"):
            send(1)
        return
    assert [send(amount).status_code for amount in (1, 1, 2)] == [200, 200, 409]
    assert Entry.objects.count() == 1


def test_the_examples_route(mount, alice, settings):
    settings.ROOT_URLCONF = "example_project.urls"
    first, second = (alice.post({"name": "Savings"}, path="/ninja/accounts") for _ in range(2))
    assert (first.status_code, replayed(second)) == (201, True)
    assert first.json()["id"] == Account.objects.get(owner=alice.user, name="Savings").pk
    assert Caller("Token wrong").post(path="/ninja/accounts").status_code == 401
