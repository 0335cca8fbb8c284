"""A Django view's handler as work, inside its decorators and its mixins' dispatch."""

from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponseBase
from django.views.generic.detail import SingleObjectMixin
from django.views.generic.edit import BaseCreateView

from ... import scopes
from ..authorisation import AuthorisingWork
from ..drf.views import is_anonymous
from .placement import require_class_checks_outside


class DjangoWork(AuthorisingWork):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        require_class_checks_outside(self.view, self.request.method)

    def call_handler(self) -> HttpResponseBase:
        for_guest = self.attempt.key and hasattr(self.request, scopes._TAKEN_FOR_GUEST)
        response: object = super().call_handler()
        # DRF leaves its user and its `auth` on Django's request too.
        if for_guest and hasattr(self.request, "auth") and not is_anonymous(self.request):
            raise ImproperlyConfigured(
                f"{self.view_name} calls a DRF view that authenticates inside the protection, so "
                "all its callers would share their keys. Decorate the DRF view instead."
            )
        if not isinstance(response, HttpResponseBase):
            raise ValueError(
                f"The view {self.view_name} returned {type(response).__name__}, not an "
                "HttpResponse. A decorator that makes the response belongs below @idempotent."
            )
        return response

    def rendered(self) -> HttpResponseBase:
        try:
            return super().rendered()
        except Exception as error:
            if self.policy.mode == "receipt":
                raise
            # A template may raise a 404, which must not hide that the handler's writes stand.
            raise self.as_failure(error)  # noqa: B904 (it is the error itself, or chained to it)

    def is_detail_route(self) -> bool:
        view = self.view
        if not isinstance(view, SingleObjectMixin):
            return False
        if type(view).get_object is not SingleObjectMixin.get_object:
            return True
        # In the URL of a view that creates, the pk is that of a parent.
        names = set() if isinstance(view, BaseCreateView) else set(self.view.kwargs)
        return view.pk_url_kwarg in names or view.slug_url_kwarg in names
