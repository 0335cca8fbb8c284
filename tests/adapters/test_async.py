"""What is particular to async handlers. The contract suite has what they share with the others."""

import asyncio
import threading
from datetime import timedelta

import adrf.decorators
import adrf.generics
import adrf.routers
import adrf.serializers
import adrf.viewsets
import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import connection, connections
from django.db.transaction import TransactionManagementError, non_atomic_requests
from django.http import HttpResponse, JsonResponse
from django.test import AsyncClient, AsyncRequestFactory, TestCase, override_settings
from django.urls import path
from django.utils import translation
from django.utils.decorators import method_decorator
from django.views import View
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response

from django_idempotency import (
    IdempotentMixin,
    current,
    idempotency_exempt,
    idempotent,
    presets,
    protect,
)
from django_idempotency._views.checks import check_views
from django_idempotency.models import Record, Reservation
from tests import urls
from tests.app.models import Entry
from tests.contract.adapters import ADAPTERS
from tests.support.api import KEY, OTHER_KEY, Caller, refusal, replayed
from tests.support.concurrency import PATIENCE


async def create(request):
    return JsonResponse({"id": (await Entry.objects.acreate()).pk}, status=201)


async def post(key=KEY, client=None, path="/x/"):
    client = client or AsyncClient(raise_request_exception=False)
    headers = {"Idempotency-Key": key} if key else {}
    return await client.post(path, {}, content_type="application/json", headers=headers)


def run(scenario):
    """As Django runs an async test."""

    async def patiently():
        async with asyncio.timeout(PATIENCE):
            return await scenario()

    return async_to_sync(patiently)()


def run_as_a_server(scenario):
    """With no sync code above, and a thread for the request."""

    async def serve():
        async with ThreadSensitiveContext(), asyncio.timeout(PATIENCE):
            try:
                return await scenario()
            finally:
                await sync_to_async(connections.close_all)()

    return asyncio.run(serve())


anywhere = pytest.mark.parametrize("run", [run, run_as_a_server])


# Tasks that the handler left running


@anywhere
@pytest.mark.parametrize("thread_sensitive", [True, False])
def test_a_task_left_running_cannot_write(mode, policy, mount, run, thread_sensitive):
    answered, tasks = asyncio.Event(), []

    def write_and_close():
        try:
            Entry.objects.create(amount=2)
        finally:
            connection.close()

    async def write():
        tasks.append(asyncio.current_task())
        await answered.wait()
        await sync_to_async(write_and_close, thread_sensitive=thread_sensitive)()

    async def fail():
        await Entry.objects.acreate(amount=1)
        raise KeyError

    async def view(request):
        await asyncio.gather(write(), fail())

    async def scenario():
        assert (await post()).status_code == 500
        answered.set()
        with pytest.raises((RuntimeError, TransactionManagementError), match=r"outlived|quit"):
            await tasks[0]
        return [entry.amount async for entry in Entry.objects.all()]

    mount(idempotent(policy)(view))
    assert run(scenario) == ([] if mode == "receipt" else [1])


def test_a_task_left_running_under_wsgi_cannot_write(mount):
    go, tasks = asyncio.Event(), []

    async def write():
        await go.wait()
        await Entry.objects.acreate()

    @idempotent(presets.RECEIPT)
    async def inner(request):
        tasks.append(asyncio.create_task(write()))
        return HttpResponse(status=400)

    async def outer(request):
        response = await inner(request)
        go.set()
        with pytest.raises((RuntimeError, TransactionManagementError), match=r"outlived|quit"):
            await tasks[0]
        return response

    mount(outer)
    assert (Caller().post().status_code, Entry.objects.count()) == (400, 0)


@anywhere
def test_awaited_tasks_share_the_receipt(mount, run):
    statuses = [201, 400]

    async def view(request):
        async with asyncio.TaskGroup() as group:
            group.create_task(Entry.objects.acreate())
            group.create_task(sync_to_async(Entry.objects.create)())
        return HttpResponse(status=statuses.pop())

    mount(idempotent(presets.RECEIPT, commit_client_errors=False)(view))
    assert (run(post).status_code, Entry.objects.count()) == (400, 0)
    assert (run(post).status_code, Entry.objects.count()) == (201, 2)


@pytest.mark.parametrize("protection", [idempotent, idempotency_exempt])
def test_a_request_that_is_not_protected_keeps_its_tasks(mount, protection):
    go, tasks = asyncio.Event(), []

    async def write():
        await go.wait()
        await Entry.objects.acreate()

    async def view(request):
        tasks.append(asyncio.create_task(write()))
        return HttpResponse()

    async def scenario():
        response = await post(key=None)
        go.set()
        await tasks[0]
        return response

    mount(protection(view))
    response = run(scenario)
    assert ("X-Request-Id" in response, Entry.objects.count()) == (protection is idempotent, 1)


# Threads and connections


def test_requests_never_share_a_transaction(row_locks, mount):
    both, used = asyncio.Barrier(2), []

    async def view(request):
        fails = request.idempotency.key == OTHER_KEY
        await Entry.objects.acreate(amount=fails)
        used.append(await sync_to_async(connections.__getitem__)("default"))
        await both.wait()
        assert await Entry.objects.acount() == 1
        await both.wait()
        return HttpResponse(status=400 if fails else 201)

    mount(idempotent(presets.RECEIPT, commit_client_errors=False)(view))
    responses = run(lambda: asyncio.gather(post(KEY), post(OTHER_KEY)))
    assert [response.status_code for response in responses] == [201, 400]
    assert Entry.objects.get().amount == 0
    assert [each.connection for each in set(used)] == [None, None]


def test_a_duplicate_that_waits_blocks_no_shared_thread(
    mode, side_by_side, policy, mount, monkeypatch
):
    entered, released, waiting = asyncio.Event(), asyncio.Event(), threading.Event()
    answered = threading.Event()

    def sleep(seconds):
        waiting.set()
        assert answered.wait(PATIENCE)

    async def view(request):
        entered.set()
        await released.wait()
        return await create(request)

    async def unprotected(request):
        return await create(request)

    async def scenario():
        first = asyncio.create_task(post())
        await entered.wait()
        duplicate = asyncio.create_task(post())
        await asyncio.to_thread(waiting.wait, PATIENCE)
        assert (await post(path="/other/")).status_code == 201
        released.set()
        await first
        answered.set()
        return await duplicate

    monkeypatch.setattr("time.sleep", sleep)
    mount(idempotent(policy, wait=timedelta(seconds=PATIENCE))(view))
    mount(non_atomic_requests(unprotected), "other/")
    assert replayed(run(scenario))


@pytest.mark.parametrize("server", ["asgi", "wsgi"])
def test_the_handler_has_the_connection_that_middleware_prepared(mount, server):
    used = []

    def note_connection():
        used.append(connections["default"])

    @idempotent(presets.RECEIPT)
    async def inner(request):
        await sync_to_async(note_connection)()
        return HttpResponse()

    async def outer(request):
        await sync_to_async(note_connection)()
        return await inner(request)

    mount(outer)
    assert (run_as_a_server(post) if server == "asgi" else Caller().post()).status_code == 200
    assert used[0] is used[1]


@anywhere
def test_what_the_handler_set_in_its_context_is_kept(run):
    @idempotent
    async def view(request):
        translation.activate("pt-br")
        return HttpResponse()

    async def scenario():
        with translation.override("en"):
            await view(AsyncRequestFactory().post("/", headers={"Idempotency-Key": KEY}))
            return translation.get_language()

    assert run(scenario) == "pt-br"


def test_two_calls_side_by_side_cannot_share_one_key(mode, policy, mount):
    inner = idempotent(policy)(create)

    async def outer(request):
        calls = await asyncio.gather(inner(request), inner(request), return_exceptions=True)
        assert {type(each) for each in calls} == {JsonResponse, ImproperlyConfigured}
        return HttpResponse()

    mount(outer)
    assert (Caller().post().status_code, Entry.objects.count()) == (200, 1)


# Notes and steps


@anywhere
def test_a_note_is_saved_before_the_handler_goes_on(mount, run):
    async def view(request):
        await current().anote(reference="pay_77")
        return JsonResponse((await Record.objects.aget()).notes)

    mount(idempotent(view))
    assert run(post).json() == {"reference": "pay_77"}


@pytest.mark.parametrize("name", ["async_function", "async_class", "adrf", "ninja", "async_ninja"])
def test_a_retry_resumes_after_the_finished_steps(atomic_requests, mount, alice, name):
    if atomic_requests and not ADAPTERS[name].allows_atomic_requests:
        pytest.skip("Django serves no such view under ATOMIC_REQUESTS")
    divisors = [1, 0]

    def checkout(request):
        order = current().step("order", lambda: Entry.objects.create().pk, mode="receipt")
        current().step("ship", lambda: 1 / divisors.pop(), mode="receipt")
        return Response({"id": order}, status=201)

    mount(ADAPTERS[name].protect(checkout, presets.RESUMABLE))
    failed, resumed, again = (alice.post() for _ in range(3))
    assert (failed.status_code, resumed.status_code, replayed(again)) == (500, 201, True)
    assert resumed.json()["id"] == Entry.objects.get().pk


# Cancellation


@anywhere
def test_a_cancelled_request_runs_to_its_end(mode, policy, mount, run):
    entered, released = asyncio.Event(), asyncio.Event()

    async def view(request):
        entered.set()
        await released.wait()
        return await create(request)

    async def scenario():
        request = asyncio.create_task(post())
        await entered.wait()
        for _ in range(3):
            request.cancel()
            await asyncio.sleep(0)
        released.set()
        await asyncio.wait([request])
        return request.cancelled(), replayed(await post())

    mount(idempotent(policy)(view))
    assert (run(scenario), Entry.objects.count()) == ((True, True), 1)


@anywhere
def test_a_handler_that_is_itself_cancelled_has_failed(mode, policy, mount, run):
    async def view(request):
        await Entry.objects.acreate()
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    async def scenario():
        with pytest.raises(asyncio.CancelledError):
            await post()

    mount(idempotent(policy)(view))
    run(scenario)
    if mode == "receipt":
        assert (Entry.objects.count(), Record.objects.count()) == (0, 0)
    else:
        assert Reservation.objects.indeterminate().get().failure.endswith("CancelledError")


# The caller


def test_the_sessions_user_names_the_caller(mount, alice, new_caller):
    async def as_user(user):
        client = AsyncClient()
        await client.aforce_login(user)
        return replayed(await post("1", client))

    mount(login_required(idempotent(create)))
    users = [alice.user, new_caller("bob").user, alice.user]
    assert [async_to_sync(as_user)(user) for user in users] == [False, False, True]


def test_a_caller_known_only_to_auser(mount, alice):
    inner = idempotent(create)

    async def outer(request):
        request.auser = User.objects.aget
        return await inner(request)

    mount(outer)
    assert (Caller().post(key="1").status_code, Record.objects.get().actor) == (201, "alice")


def test_an_async_authorize_replay_is_awaited(mount):
    @idempotent
    class Create(View):
        async def post(self, request):
            return await create(request)

        async def authorize_replay(self, request):
            if await Entry.objects.aexists():
                raise PermissionDenied

    mount(Create)
    assert [Caller().post().status_code for _ in range(2)] == [201, 403]


# Placements


@pytest.mark.parametrize("name", ["scope", "key_from", "fingerprint"])
def test_an_async_hook_fails_at_import(name):
    with pytest.raises(ValueError, match="not async"):
        idempotent(**{name: create})


class Creating(View):
    async def post(self, request):
        return await create(request)


class DecoratedHandler(View):
    @idempotent(presets.RECEIPT)
    async def post(self, request):
        return await create(request)


@method_decorator(idempotent(presets.RECEIPT), "post")
class ByMethodDecorator(Creating):
    pass


class ByMixin(IdempotentMixin, Creating):
    async def dispatch(self, request):
        return await super().dispatch(request)


class EntrySerializer(adrf.serializers.ModelSerializer):
    class Meta:
        model = Entry
        fields = ["id", "amount"]


class Entries(adrf.viewsets.ModelViewSet):
    queryset = Entry.objects.all()
    serializer_class = EntrySerializer


class CreateEntry(adrf.generics.CreateAPIView):
    serializer_class = EntrySerializer


class DecoratedCreate(CreateEntry):
    acreate = idempotent(presets.RECEIPT)(CreateEntry.acreate)


class RefinedCreate(IdempotentMixin, DecoratedCreate):
    pass


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (DecoratedHandler, "receipt"),
        (ByMethodDecorator, "receipt"),
        (ByMixin, "reservation"),
        (idempotent(adrf.decorators.api_view(["POST"])(create)), "reservation"),
        (adrf.decorators.api_view(["POST"])(idempotent(create)), "reservation"),
        (idempotent(type("V", (CreateEntry,), {})), "reservation"),
        (DecoratedCreate, "receipt"),
        (RefinedCreate, "receipt"),
        (protect([path("", CreateEntry.as_view())], presets.RECEIPT)[0].callback, "receipt"),
    ],
)
def test_a_placement(mount, alice, view, expected):
    mount(view)
    caller = Caller() if view in (DecoratedHandler, ByMethodDecorator, ByMixin) else alice
    first, second = caller.post(), caller.post()
    assert (first.status_code, replayed(second), Entry.objects.count()) == (201, True, 1)
    assert (Record.objects.get().mode, check_views()) == (expected, [])


@pytest.fixture
def route_viewset(mount):
    def add(viewset):
        router = adrf.routers.SimpleRouter()
        router.register("x", viewset)
        urls.urlpatterns[:0] = router.urls

    return add


def test_an_adrf_viewset(mode, policy, atomic_requests, route_viewset, alice):
    route_viewset(idempotent(policy)(type("V", (Entries,), {})))
    url = f"/x/{alice.post().json()['id']}/"
    assert alice.send("GET", url).status_code == 200
    for method, status in [("PATCH", 200), ("PUT", 200), ("DELETE", 204)]:
        first, second = (alice.send(method, url, key=method) for _ in range(2))
        assert (first.status_code, second.status_code, replayed(second)) == (status, status, True)
    assert refusal(alice.post({"amount": 99})) == (409, "conflict")


def test_a_replay_looks_for_the_object_as_adrf_does(route_viewset, alice):
    @idempotent
    class Visible(Entries):
        async def afilter_queryset(self, queryset):
            return queryset.filter(amount__lt=100)

    route_viewset(Visible)
    url = f"/x/{Entry.objects.create().pk}/"
    assert [alice.send("PATCH", url).status_code for _ in range(2)] == [200, 200]
    Entry.objects.update(amount=100)
    assert refusal(alice.send("PATCH", url)) == (410, "response_gone")


def test_atomic_requests_undo_an_adrf_error_without_a_key(set_atomic_requests, mount, alice):
    async def view(request):
        await Entry.objects.acreate()
        if "fail" in request.data:
            raise ValidationError
        return Response()

    set_atomic_requests()
    mount(idempotent(adrf.decorators.api_view(["POST"])(view)))
    assert (alice.post({"fail": 1}, key=None).status_code, Entry.objects.count()) == (400, 0)
    assert (alice.post(key=None).status_code, Entry.objects.count()) == (200, 1)


urlpatterns = [
    path(f"{mode}/", idempotent(mode=mode)(create)) for mode in ("receipt", "reservation")
]


@override_settings(ROOT_URLCONF=__name__)
class InsideATestCase(TestCase):
    async def test_requests_use_the_tests_transaction(self):
        keys = {"/receipt/": KEY, "/reservation/": OTHER_KEY}
        calls = [post(key, path=path) for path, key in keys.items() for _ in range(2)]
        responses = await asyncio.gather(*calls)
        assert sorted(map(replayed, responses)) == [False, False, True, True]
        assert await Entry.objects.acount() == 2

    async def test_the_same_again_since_they_were_rolled_back(self):
        await self.test_requests_use_the_tests_transaction()
