"""Django's own views: where the decorator may stand, and what is particular to them."""

from functools import wraps

import pytest
from django.contrib.admin.views.decorators import staff_member_required
from django.contrib.auth.decorators import login_required, permission_required, user_passes_test
from django.contrib.auth.mixins import LoginRequiredMixin
from django.contrib.auth.models import User
from django.core import checks
from django.core.exceptions import ImproperlyConfigured, PermissionDenied
from django.db import connection, transaction
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, RequestFactory
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.generic import CreateView, DeleteView, FormView, UpdateView
from rest_framework.views import APIView

from django_idempotency import IdempotentMixin, idempotency_exempt, idempotent, presets, scopes
from django_idempotency.models import Record
from tests import urls
from tests.app.models import Entry
from tests.support.api import KEY, OTHER_KEY, Caller, Handler, refusal, replayed, write_then

FORM = "application/x-www-form-urlencoded"


def create(request, **kwargs):
    return JsonResponse({"id": Entry.objects.create().pk}, status=201)


def view_with(*bases, **attributes):
    return type("V", (*bases, View), {"post": lambda self, request: create(request), **attributes})


def logged_in(name, **options):
    client = Client()
    user = User.objects.create_superuser(name)
    client.force_login(user)
    caller = Caller(**options)
    caller.user, caller.headers = user, {"Cookie": f"sessionid={client.session.session_key}"}
    return caller


@pytest.fixture
def alice():
    return logged_in("alice")


@pytest.fixture
def bob():
    return logged_in("bob", raise_request_exception=True)


def function(policy):
    return login_required(idempotent(policy)(create))


def stacked_function(policy):
    return login_required(idempotent(retention=None)(never_cache(idempotent(policy)(create))))


def class_decorator(policy):
    return idempotent(policy)(view_with(LoginRequiredMixin))


def mixin_first(policy):
    return view_with(IdempotentMixin, LoginRequiredMixin, idempotency_policy=policy)


def mixin_second(policy):
    return view_with(LoginRequiredMixin, IdempotentMixin, idempotency_policy=policy)


def check_on_dispatch(policy):
    return idempotent(policy)(method_decorator(login_required, "dispatch")(view_with()))


def check_in_the_urls(policy):
    return login_required(view_with(IdempotentMixin).as_view(idempotency_policy=policy))


def decorated_handler(policy):
    post = idempotent(policy)(lambda self, request: create(request))
    return view_with(LoginRequiredMixin, post=post)


def decorated_handler_below_its_check(policy):
    post = idempotent(policy)(lambda self, request: create(request))
    return view_with(post=method_decorator(login_required)(post))


def through_method_decorator(policy):
    return method_decorator([login_required, idempotent(policy), never_cache], "post")(view_with())


def decorated_handler_in_a_protected_class(policy):
    return idempotent(decorated_handler(policy))


HANDLER_ONLY = [decorated_handler_below_its_check, through_method_decorator]
WHOLE = [
    decorated_handler,
    function,
    stacked_function,
    class_decorator,
    mixin_first,
    mixin_second,
    check_on_dispatch,
    check_in_the_urls,
    decorated_handler_in_a_protected_class,
]


@pytest.mark.parametrize("form", HANDLER_ONLY + WHOLE)
def test_each_form_protects_once_and_after_the_login_check(
    mode, atomic_requests, policy, mount, alice, form
):
    mount(form(policy))
    assert (Caller().post().status_code, Record.objects.count()) == (302, 0)
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.content, replayed(second)) == (201, first.content, True)
    assert (Entry.objects.count(), Record.objects.get().mode) == (1, mode)
    User.objects.update(is_active=False)
    assert alice.post().status_code == 302


def on_post(*decorators):
    return method_decorator(decorators, "post")(view_with())


def child_of(parent, decorator=lambda post: post):
    return type(
        "V", (parent,), {"post": decorator(lambda self, request: parent.post(self, request))}
    )


def decorated_helper():
    pay = idempotent(method_decorator(login_required)(lambda self, request: create(request)))
    return view_with(
        pay=pay, post=idempotent(mode="receipt")(lambda self, request: self.pay(request))
    )


def own_decorator(view):
    return wraps(view)(lambda request: view(request))


def assert_fails(caller, code, fix):
    found = checks.run_checks(tags=["django_idempotency"])
    assert [message.id for message in found] == [f"django_idempotency.{code}"]
    with pytest.raises(ImproperlyConfigured, match=fix):
        caller.post()
    assert (Entry.objects.count(), Record.objects.count()) == (0, 0)


@pytest.mark.any_database
@pytest.mark.parametrize(
    "make_view",
    [
        lambda: idempotent(login_required(create)),
        lambda: idempotent(permission_required("app.add_entry", raise_exception=True)(create)),
        lambda: idempotent(user_passes_test(bool)(create)),
        lambda: idempotent(own_decorator(staff_member_required(create))),
        lambda: login_required(idempotent(permission_required("app.add_entry")(create))),
        lambda: idempotent(login_required(idempotent(create))),
        lambda: idempotent(on_post(login_required)),
        lambda: method_decorator(login_required, "post")(idempotent(view_with())),
        lambda: idempotent(child_of(on_post(login_required))),
        lambda: child_of(on_post(login_required), idempotent),
        lambda: on_post(idempotent, login_required),
        lambda: method_decorator(idempotent, "post")(on_post(login_required)),
        decorated_helper,
    ],
)
def test_an_access_check_inside_the_protection_fails(mount, bob, make_view):
    mount(make_view())
    assert_fails(bob, "E018", "Put it above @idempotent")


@pytest.mark.any_database
@pytest.mark.parametrize(
    "make_view",
    [
        lambda: method_decorator(idempotent, "dispatch")(view_with(LoginRequiredMixin)),
        lambda: view_with(dispatch=idempotent(View.dispatch)),
        lambda: type(
            "Child",
            (view_with(dispatch=idempotent(View.dispatch)),),
            {"dispatch": lambda self, request: type(self).__mro__[-3].dispatch(self, request)},
        ),
        lambda: view_with(setup=idempotent(View.setup)),
        lambda: method_decorator(idempotent, "dispatch")(view_with(APIView)),
        lambda: method_decorator(idempotent, "form_valid")(
            type("V", (CreateView,), {"model": Entry, "fields": []})
        ),
    ],
)
def test_the_decorator_on_a_method_that_is_no_handler_fails(mount, bob, make_view):
    mount(make_view())
    assert_fails(bob, "E007", "Decorate the view's class, or a handler")


def test_the_result_of_as_view_fails_at_import():
    with pytest.raises(ImproperlyConfigured, match="Decorate the class"):
        idempotent(login_required(FormView.as_view()))


def test_a_function_may_be_called_dispatch(mount, alice):
    @mount
    @idempotent
    def dispatch(request):
        return create(request)

    assert [replayed(alice.post()) for _ in range(2)] == [False, True]


def test_an_exemption(mount, alice):
    mount(idempotency_exempt(idempotent(create)))
    post = idempotency_exempt(method_decorator(login_required)(view_with().post))
    mount(idempotent(view_with(post=post)), "y/")
    assert [alice.post(path=path).status_code for path in ("/x/", "/y/")] == [201, 201]
    assert not Record.objects.exists()


def test_a_form_views_put_is_protected_as_its_post(mount, alice):
    post = idempotent(presets.RECEIPT)(CreateView.post)
    attributes = {"model": Entry, "fields": [], "success_url": "/done/", "post": post}
    mount(idempotent(type("V", (CreateView,), attributes)))
    assert [replayed(alice.send("PUT", "/x/")) for _ in range(2)] == [False, True]
    assert (Entry.objects.count(), Record.objects.get().mode) == (1, "receipt")


def test_a_view_that_another_calls_shares_its_claim(mode, atomic_requests, policy, mount, alice):
    decline = write_then(lambda request: HttpResponse(status=409))
    inner = idempotent(mode="receipt", commit_client_errors=False)(decline)
    mount(idempotent(policy)(write_then(lambda request: HttpResponse(inner(request).status_code))))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    assert Entry.objects.count() == 1


def test_an_exempt_view_does_not_exempt_one_that_it_calls(mount, alice):
    inner = idempotent(create)
    mount(idempotency_exempt(lambda request: inner(request)))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]


@pytest.mark.django_db
def test_a_test_may_call_a_view_directly(mode, atomic_requests, policy):
    view, request = idempotent(policy)(create), RequestFactory().post("/", HTTP_IDEMPOTENCY_KEY=KEY)
    assert [replayed(view(request)) for _ in range(2)] == [False, True]
    assert Record.objects.get().view_name == f"{__name__}.create"


def report_transaction(request):
    return JsonResponse({"atomic": connection.in_atomic_block, "key": request.idempotency.key})


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(
    ("make_view", "follows_setting"),
    [
        (lambda: never_cache(idempotent(report_transaction)), True),
        (lambda: idempotency_exempt(report_transaction), True),
        (lambda: transaction.non_atomic_requests(idempotent(report_transaction)), False),
        (
            lambda: idempotent(transaction.non_atomic_requests(own_decorator(report_transaction))),
            False,
        ),
    ],
)
def test_a_function_gets_the_transaction_that_the_project_configured(
    atomic_requests, mount, alice, make_view, follows_setting, method
):
    mount(make_view())
    for key in (KEY, None):
        response = alice.send(method, "/x/", key=key)
        assert response.json()["atomic"] == (atomic_requests and follows_setting)


def test_a_wrapper_that_hides_the_view_leaves_the_transaction_to_django(
    mode, policy, set_atomic_requests, mount, bob
):
    set_atomic_requests()
    view = idempotent(policy)(create)
    mount(lambda request: view(request))
    if mode == "receipt":
        assert [replayed(bob.post()) for _ in range(2)] == [False, True]
    else:
        with pytest.raises(ImproperlyConfigured, match="inside a transaction"):
            bob.post()


def test_a_request_without_a_key_still_gets_its_id(mount, alice):
    mount(idempotent(create))
    assert alice.post(key=None, headers={"X-Request-Id": "r1"})["X-Request-Id"] == "r1"


def test_a_redirect_to_the_login_page_commits(mode, policy, mount, settings):
    mount(idempotent(policy)(write_then(lambda request: redirect(settings.LOGIN_URL))))
    assert [replayed(Caller().post()) for _ in range(2)] == [False, True]
    assert Entry.objects.count() == 1


def test_a_template_is_rendered_once_inside_the_transaction(atomic_requests, mount, alice):
    renderings = []
    template = engines["django"].from_string("{{ look }}")
    context = {"look": lambda: renderings.append(connection.in_atomic_block) or "page"}
    mount(idempotent(mode="receipt")(lambda request: TemplateResponse(request, template, context)))
    assert [alice.post().content for _ in range(2)] == [b"page", b"page"]
    assert renderings == [True]


def test_a_template_that_raises_a_404_does_not_pass_for_nothing_happened(mount, alice):
    def look():
        raise Http404

    template = engines["django"].from_string("{{ look }}")
    mount(idempotent(write_then(lambda r: TemplateResponse(r, template, {"look": look}))))
    assert alice.post().status_code == 500
    assert refusal(alice.post()) == (503, "indeterminate")


def test_a_view_that_returns_no_response_has_failed(mount, bob):
    mount(idempotent(mode="receipt")(write_then(lambda request: {"id": 1})))
    with pytest.raises(ValueError, match="returned dict, not an HttpResponse"):
        bob.post()
    assert not Entry.objects.exists()


@pytest.mark.parametrize(("error", "status"), [(Http404(), 404), (PermissionDenied(), 403)])
def test_a_reservation_stores_the_projects_error_page_and_never_the_debug_page(
    mount, alice, monkeypatch, settings, error, status
):
    def page(request, exception):
        return HttpResponse("our page", status=status)

    settings.DEBUG = True
    monkeypatch.setattr(urls, f"handler{status}", page, raising=False)
    mount(idempotent(write_then(error)))
    first, second = alice.post(), alice.post()
    assert (first.status_code, second.status_code, second.content) == (status, status, b"our page")


def test_a_projects_own_client_error_has_no_answer_to_store(mount, alice):
    mount(idempotent(client_errors=(KeyError,))(write_then(KeyError())))
    assert alice.post().status_code == 500
    assert refusal(alice.post()) == (503, "indeterminate")


@pytest.mark.parametrize("preset", [presets.RECEIPT, presets.IETF, presets.STRIPE])
def test_a_refusal_reads_as_under_drf(mount, new_caller, preset):
    mount(idempotent(preset)(create))
    mount(idempotent(preset)(view_with(APIView)), "drf/")
    carol, options = new_caller("carol"), {"key": "", "headers": {"X-Request-Id": "r1"}}
    ours, drfs = carol.post(**options), carol.post(path="/drf/", **options)
    assert (ours.status_code, ours.json()) == (drfs.status_code, drfs.json())
    assert ours["Content-Type"] == drfs["Content-Type"]


@pytest.mark.parametrize("scope", [None, scopes.per_user, scopes.per_credential])
def test_the_scope_is_the_user_and_a_guest_needs_a_uuid(mount, alice, bob, scope):
    mount(idempotent(scope=scope)(create))
    callers = [alice, bob, Caller()]
    assert [replayed(each.post()) for each in callers * 2] == [False] * 3 + [True] * 3
    assert sorted(Record.objects.values_list("actor", flat=True)) == ["alice", "anonymous", "bob"]
    assert refusal(Caller().post(key="order-1")) == (400, "key_invalid")
    assert alice.post(key="order-1").status_code == 201


def test_a_project_without_users_has_only_guests(mount, settings):
    settings.MIDDLEWARE = []
    mount(idempotent(create))
    assert [replayed(Caller().post()) for _ in range(2)] == [False, True]


def test_hooks_get_djangos_request(mount, alice):
    seen = []

    def giving(value):
        return lambda request: seen.append(request) or value

    hooks = {"scope": "s", "key_from": "k", "fingerprint": b"", "using": "default"}
    mount(idempotent(**{name: giving(value) for name, value in hooks.items()})(create))
    assert alice.post().status_code == 201
    assert [isinstance(request, HttpRequest) for request in seen] == [True] * 4


def test_an_empty_upload_that_the_csrf_check_has_read(mount):
    mount(idempotent(create))
    headers = {"Idempotency-Key": KEY, "X-CSRFToken": "t" * 32, "Cookie": f"csrftoken={'t' * 32}"}
    browser = Client(enforce_csrf_checks=True, headers=headers)
    assert [replayed(browser.post("/x/", {})) for _ in range(2)] == [False, True]


class Owned:
    fields, success_url, slug_field = ["amount"], "/done/", "owner"

    def get_queryset(self):
        return Entry.objects.filter(owner=self.request.user.username)


class Mine(Owned):
    def get_object(self):
        if entry := self.get_queryset().first():
            return entry
        raise Http404


def post_form(caller, path, **options):
    return caller.post("amount=5", path=path, content_type=FORM, **options)


@pytest.mark.parametrize(
    ("base", "route", "path"),
    [(Owned, "x/<pk>/", "/x/7/"), (Owned, "x/<slug>/", "/x/alice/"), (Mine, "x/", "/x/")],
)
def test_a_caller_who_lost_the_object_gets_no_replay(
    mode, atomic_requests, policy, mount, alice, base, route, path
):
    mount(idempotent(policy)(type("V", (base, UpdateView), {})), route)
    Entry.objects.create(pk=7, owner="alice")
    assert post_form(alice, path).status_code == 302
    Entry.objects.update(owner="bob")
    assert refusal(post_form(alice, path)) == (410, "response_gone")
    Entry.objects.update(owner="alice")
    assert replayed(post_form(alice, path))


def test_a_delete_view_replays(mode, atomic_requests, policy, mount, alice):
    mount(idempotent(policy)(type("V", (Owned, DeleteView), {})), "x/<pk>/")
    Entry.objects.create(pk=7, owner="alice")
    first, second = post_form(alice, "/x/7/"), post_form(alice, "/x/7/")
    assert (first.status_code, second.status_code, replayed(second)) == (302, 302, True)
    assert post_form(alice, "/x/7/", key=OTHER_KEY).status_code == 404


def test_the_pk_in_a_create_views_url_is_not_looked_up(mount, alice):
    mount(idempotent(type("V", (Owned, CreateView), {})), "x/<pk>/")
    unrelated = Entry.objects.create(owner="alice")
    path = f"/x/{unrelated.pk}/"
    post_form(alice, path)
    unrelated.delete()
    assert replayed(post_form(alice, path))


def test_authorize_replay(mode, policy, mount, alice):
    check = Handler(lambda request: None)
    mount(idempotent(policy)(view_with(authorize_replay=check)))
    assert [replayed(alice.post()) for _ in range(2)] == [False, True]
    check.act = write_then(PermissionDenied())
    assert (alice.post().status_code, check.runs) == (403, 2)
