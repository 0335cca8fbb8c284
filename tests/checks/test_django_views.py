"""The checks, as they apply to Django's own views."""

import pytest
from django.db import transaction
from django.forms import modelform_factory
from django.utils.decorators import method_decorator
from django.views.generic import CreateView

from django_idempotency import IdempotentMixin, idempotent, presets
from tests.adapters.test_django_views import (
    HANDLER_ONLY,
    WHOLE,
    create,
    decorated_handler,
    through_method_decorator,
    view_with,
)
from tests.app.models import Entry
from tests.checks.test_checks import found

pytestmark = pytest.mark.any_database


@pytest.mark.parametrize("form", HANDLER_ONLY + WHOLE)
def test_no_placement_minds_atomic_requests(mode, atomic_requests, policy, mount, form):
    mount(form(policy))
    assert found() == []


def overriding(parent):
    return type("Child", (parent,), {"post": lambda self, request: parent.post(self, request)})


@pytest.mark.parametrize(
    ("make_view", "codes"),
    [
        (lambda: idempotent(presets.FORM)(create), []),
        (lambda: view_with(idempotency_policy=presets.FORM), ["E008"]),
        (lambda: view_with(IdempotentMixin, idempotency_policy="receipt"), ["E009"]),
        (lambda: idempotent(presets.WEBHOOK)(create), ["E010", "E027"]),
        (lambda: idempotent(presets.MUCANDA)(create), ["E011"]),
        (lambda: idempotent(using="other")(create), ["E013"]),
        (lambda: transaction.atomic(idempotent(create)), ["E016"]),
        (lambda: transaction.atomic(idempotent(presets.RESUMABLE)(create)), ["E016"]),
        (lambda: idempotent(transaction.atomic(create)), []),
        (
            lambda: idempotent(method_decorator(transaction.atomic, "dispatch")(view_with())),
            ["E016"],
        ),
        (lambda: idempotent(method_decorator(transaction.atomic, "post")(view_with())), []),
        (lambda: overriding(decorated_handler(presets.FORM)), []),
        (lambda: overriding(through_method_decorator(presets.FORM)), ["E025"]),
        (lambda: view_with(delete=idempotent(presets.FORM)(lambda self, request: None)), ["E026"]),
    ],
)
def test_a_view(mount, make_view, codes):
    mount(make_view())
    assert found() == codes


@pytest.mark.parametrize(
    "attributes", [{"model": Entry}, {"form_class": modelform_factory(Entry, fields=[])}]
)
def test_a_router_that_parts_a_forms_model_from_its_receipt(mount, settings, attributes):
    class Router:
        def db_for_write(self, model, **hints):
            return "other" if model is Entry else None

    settings.DATABASE_ROUTERS = [Router()]
    mount(idempotent(presets.FORM)(type("View", (CreateView,), attributes)))
    assert found() == ["E014"]


def test_a_refusal_page_that_cannot_be_found(settings):
    settings.ROOT_URLCONF = "example_project.urls"
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "APP_DIRS": False}]
    assert found() == ["E019"]
