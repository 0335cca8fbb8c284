"""What every page of the console needs: permissions, addresses and a frame."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from django import forms
from django.contrib import admin, messages
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.encoding import escape_uri_path
from django.utils.translation import gettext as _

from .. import _settings
from .._http import keys
from ..models import UNRESOLVED, CommandReceipt, Kind, Mode, Reconciliation, Record, Reservation
from . import _display

_MARK = "session_ended"


def telling_of_lost_forms(site: admin.AdminSite, view: Callable[..., Any]) -> Callable[..., Any]:
    """Leave a mark in the address that the login returns to, and explain it there."""

    @wraps(view)
    def wrapper(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        path, query = escape_uri_path(request.path), request.GET.copy()
        logged_in = site.has_permission(request)
        if request.method == "POST" and not logged_in:
            query[_MARK] = "1"
            login_url = reverse("admin:login", current_app=site.name)
            return redirect_to_login(f"{path}?{query.urlencode()}", login_url)
        if logged_in and query.pop(_MARK, False):
            message = _("Your session had ended, so nothing was changed. Please do it again.")
            messages.error(request, message)
            return HttpResponseRedirect(f"{path}?{query.urlencode()}")
        return view(request, *args, **kwargs)

    return wrapper


class Step(NamedTuple):
    name: str
    is_waived: bool
    # A step that was released, or that had no effect, has left only its name.
    record: Any = None
    url: str = ""

    @property
    def needs_a_person(self) -> bool:
        return bool(self.record) and _display.condition(self.record) in _display.WAITING

    @property
    def shown(self) -> dict[str, Any]:
        return _display.subject(self.record) if self.record else {}


def listed(console: ConsoleAdmin, request: HttpRequest, operation: Any) -> list[Step]:
    """In the order in which they began."""
    if not isinstance(operation, Record):
        return []
    found = {each.step_name: each for each in _records(operation)}
    waived = operation.waived_steps or ()
    return [
        Step(name, name in waived, record, console.link_to(request, record) if record else "")
        for name in operation.step_names or ()
        for record in [found.get(name)]
    ]


def in_the_way(operation: Any) -> Any:
    """The step that has to end, or be settled, before anyone decides about its operation."""
    unresolved = (each for each in _records(operation) if each.state in UNRESOLVED)
    # A resumable step that may still be resumed goes wherever its operation goes.
    return next(
        (each for each in unresolved if not (each.resume_until and each.resume_until > each.now)),
        None,
    )


def _records(operation: Any) -> Any:
    if not operation.step_names:
        return ()
    return _display.for_display(operation.steps).defer("response_body")


class ConsoleAdmin(admin.ModelAdmin):
    id_field: str

    class Media:
        css = {"all": ["django_idempotency/admin.css"]}

    # Permissions

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def may(self, request: Any, codename: str) -> bool:
        permitted = request.user.has_perm(f"django_idempotency.{codename}")
        return permitted and self.has_view_permission(request)

    def require(self, request: HttpRequest, codename: str) -> None:
        if not self.may(request, codename):
            raise PermissionDenied

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        # A site-wide action, such as an export, knows nothing of these permissions.
        actions = super().get_actions(request)
        return {name: action for name, action in actions.items() if name in (self.actions or ())}

    def visible_admin(self, request: HttpRequest, model: Any) -> Any:
        if not self.admin_site.is_registered(model):
            return None
        other = self.admin_site.get_model_admin(model)
        return other if other.has_view_permission(request) else None

    # Rows

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        if keys.fits(object_id, keys.ANY_UUID):
            for alias in _settings.databases():
                rows = _display.for_display(self.model.objects.using(alias))
                for operation in rows.filter(**{self.id_field: object_id}):
                    return operation
        return None

    def record_with_key_of(self, row: Any) -> Any:
        """The record that has the row's key now, whichever attempt it belongs to."""
        records = _display.for_display(Record.objects.using(row._state.db))
        return records.filter(digest=row.digest).defer("response_body").first()

    # Pages

    def page(self, request: HttpRequest, template: str, alias: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        list_url = self.keeping_filters(request, self.list_url(alias))
        common = {"opts": self.opts, "media": self.media, "list_url": list_url}
        context = {**self.admin_site.each_context(request), **common, **context}
        return TemplateResponse(request, f"django_idempotency/{template}.html", context)

    def confirmation(
        self,
        request: HttpRequest,
        template: str,
        title: str,
        form: forms.Form,
        operations: Sequence[Any],
        **context: Any,
    ) -> HttpResponse:
        alias = operations[0]._state.db
        back_url = self.url_of(operations[0]) if len(operations) == 1 else self.list_url(alias)
        context.update(
            title=title,
            form=form,
            operations=operations,
            subjects=[_display.subject(each) for each in operations],
            steps=listed(self, request, operations[0]) if len(operations) == 1 else [],
            back_url=self.keeping_filters(request, back_url),
        )
        return self.page(request, template, alias, **context)

    def redirect(self, request: HttpRequest, url: str) -> HttpResponse:
        return HttpResponseRedirect(self.keeping_filters(request, url))

    def back_to(self, request: HttpRequest, object_id: str) -> HttpResponse:
        """To the row's page, or to the list if the row is gone."""
        row = self.get_object(request, object_id)
        return self.redirect(request, self.url_of(row) if row else self.list_url())

    # Addresses

    def route(self, pattern: str, name: str, view: Callable[..., HttpResponse]) -> URLPattern:
        protected = self.admin_site.admin_view(partial(view, self))
        return path(pattern, protected, name=self._url_name(name))

    def url(self, name: str, *args: object) -> str:
        return reverse(f"admin:{self._url_name(name)}", args=args, current_app=self.admin_site.name)

    def url_of(self, operation: Any, name: str = "change") -> str:
        return self.url(name, getattr(operation, self.id_field))

    def link_to(self, request: HttpRequest, row: Any) -> str:
        """The page of any record or audit entry, or nothing if this operator may not see it."""
        for model in _lists_with(row):
            if other := self.visible_admin(request, model):
                return other.url_of(row)
        return ""

    def list_url(self, alias: str | None = None, **query: str) -> str:
        if alias and _display.database(alias):
            query["database"] = alias
        return self.url("changelist") + (f"?{urlencode(query)}" if query else "")

    def keeping_filters(self, request: HttpRequest, url: str) -> str:
        """The address, with the filters and search of the list that the operator came from."""
        # Django's add_preserved_filters() does not know the list's address when it has a query.
        address, _mark, own = url.partition("?")
        kept = dict(parse_qsl(self.get_preserved_filters(request)))
        if address == self.url("changelist"):
            kept = dict(parse_qsl(kept.get("_changelist_filters", "")))
        query = urlencode(kept | dict(parse_qsl(own)))
        return f"{address}?{query}" if query else address

    def _url_name(self, name: str) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}_{name}"


def _lists_with(row: Any) -> list[Any]:
    if not isinstance(row, Record):
        return [Reconciliation]
    if row.mode != Mode.RECEIPT:
        return [Reservation]
    return [CommandReceipt] if row.kind == Kind.REQUEST else [Reservation, CommandReceipt]
