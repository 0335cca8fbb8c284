"""What the handler returns: data that JSON would not give back, and kinds of response."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

from django.contrib.contenttypes.models import ContentType
from django.utils.translation import gettext_lazy
from rest_framework import serializers
from rest_framework.response import Response

from tests.app.models import Entry

from .registry import add_layer, anywhere, except_on_ninja, layer, on_drf

VALUES = {
    "decimal": Decimal("1.10"),
    "uuid": UUID(int=7),
    "datetime": datetime(2020, 1, 2, 3, 4, 5, 678901, tzinfo=UTC),
    "tuple": (1, (2, 3)),
    "int_keys": {1: "one", 2: "two"},
    "lazy_string": gettext_lazy("This field is required."),
    "float": 1e22,
    "unicode": "ação \u2028 \U0001f4b3",
}


def add_value(name, value):
    def apply(project):
        project.fillers.append(lambda data: data.update({name: value}))

    add_layer(f"data_{name}", "data", anywhere, apply)


for name, value in VALUES.items():
    add_value(name, value)


@layer(except_on_ninja)
def data_queryset(project):
    def fill(data):
        data["models"] = ContentType.objects.filter(model="entry").values("model")

    project.fillers.append(fill)


@layer(on_drf)
def data_of_serializer(project):
    class Serializer(serializers.ModelSerializer):
        class Meta:
            model = Entry
            fields = ["id", "amount"]

    project.make_data = lambda: Serializer(Entry(pk=7, amount=10)).data


class SignedResponse(Response):
    @property
    def rendered_content(self):
        self["X-Signed"] = "yes"
        return super().rendered_content


class EnvelopeResponse(Response):
    def __init__(self, result=None, *, status):
        super().__init__({"result": result}, status=status)


@layer(on_drf)
def response_class_renders(project):
    project.response_class = SignedResponse


@layer(on_drf)
def response_class_wraps(project):
    project.response_class = EnvelopeResponse


@layer(on_drf)
def response_content_type(project):
    def finish(response):
        response.content_type = "application/vnd.shop+json"

    project.finishers.append(finish)


@layer(anywhere)
def response_attribute(project):
    def finish(response):
        response.audit_tag = "payment"

    project.finishers.append(finish)


@layer(anywhere)
def response_headers(project):
    def finish(response):
        response["ETag"] = '"v1"'
        response["Vary"] = "X-Tenant"

    project.finishers.append(finish)


@layer(anywhere)
def response_cookie(project):
    project.finishers.append(lambda response: response.set_cookie("handler", "yes"))
