import re
from datetime import timedelta
from io import StringIO

import jsonschema
import pytest
from django.core.management import call_command
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.plumbing import get_doc
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse, extend_schema
from drf_spectacular.validation import validate_schema
from rest_framework.decorators import api_view
from rest_framework.renderers import BrowsableAPIRenderer, JSONRenderer
from rest_framework.views import APIView

from django_idempotency import IdempotentMixin, idempotent, presets, scopes
from tests.support.api import KEY, Entries, EntrySerializer, create

pytestmark = pytest.mark.any_database


def generate():
    schema = SchemaGenerator().get_schema(public=True)
    validate_schema(schema)
    return schema


def key_parameters(operation):
    return [each for each in operation.get("parameters", []) if each["in"] == "header"]


def test_the_examples_schema_is_valid_and_served(client):
    call_command("spectacular", "--validate", "--fail-on-warn", stdout=StringIO())
    assert client.get("/schema/?format=json").json() == generate()


def test_exactly_the_protected_operations_are_changed():
    found = {
        (method, path): [(each["name"], each["required"]) for each in key_parameters(operation)]
        for path, operations in generate()["paths"].items()
        for method, operation in operations.items()
        if key_parameters(operation) or "503" in operation["responses"]
    }
    required, optional = [("Idempotency-Key", True)], [("Idempotency-Key", False)]
    assert found == {
        ("post", "/transfers/"): required,
        ("post", "/transfers/{id}/refund/"): required,
        ("post", "/payouts/"): required,
        ("post", "/payout-batches/"): required,
        ("post", "/orders/"): required,
        ("post", "/webhooks/charges/"): [],
        ("post", "/customers/"): optional,
        ("put", "/customers/{id}/"): optional,
        ("patch", "/customers/{id}/"): optional,
        ("delete", "/customers/{id}/"): optional,
        ("post", "/credit-batches/"): [("X-Idempotency-Key", True)],
        ("post", "/clientes/"): optional,
        ("patch", "/clientes/{id}/"): optional,
        ("post", "/webhooks/deposits/"): [],
    }


@pytest.mark.parametrize("name", ["RESERVATION", "RECEIPT", "LIQI", "MUCANDA", "IETF", "STRIPE"])
def test_real_responses_fit_the_schema(mount, new_caller, name):
    policy = getattr(presets, name).replace(scope=scopes.per_user)
    mount(idempotent(policy)(type("View", (Entries,), {})))
    caller = new_caller("alice", key_header=policy.dialect.key_header)
    schema = generate()
    operation = schema["paths"]["/x/"]["post"]
    (key,) = key_parameters(operation)
    assert re.search(key["schema"]["pattern"], KEY)
    assert not re.search(key["schema"]["pattern"], "é")
    assert "example" not in str(key)
    for response in (caller.post(), caller.post({"amount": 99}), caller.post(key="")):
        documented = operation["responses"][str(response.status_code)]
        body_schema = documented["content"][response["Content-Type"]]["schema"]
        validator = jsonschema.Draft7Validator({"allOf": [body_schema], **schema})
        validator.validate(response.json())
        assert not validator.is_valid({"unrelated": 1})
    created = operation["responses"]["201"]
    assert policy.dialect.replay_header in created["headers"]
    assert ("command_id" in str(created["content"])) == (name == "RECEIPT")
    in_progress = str(policy.dialect.statuses["idempotency_in_progress"])
    assert "Retry-After" in operation["responses"][in_progress]["headers"]


def test_what_the_user_declared_stays(mount):
    @mount
    @idempotent(presets.RECEIPT)
    class View(Entries):
        @extend_schema(
            parameters=[OpenApiParameter("idempotency-key", location="header", description="Mine")],
            responses={
                201: EntrySerializer(many=True),
                409: OpenApiResponse(EntrySerializer, description="Sold out"),
            },
        )
        def create(self, request):
            return create(request)

    operation = generate()["paths"]["/x/"]["post"]
    assert [each["description"] for each in key_parameters(operation)] == ["Mine"]
    created, conflict = (operation["responses"][status] for status in ("201", "409"))
    assert created["content"]["application/json"]["schema"]["type"] == "array"
    assert conflict["description"] == "Sold out"
    choices = conflict["content"]["application/json"]["schema"]["anyOf"]
    assert [each["$ref"].split("/")[-1] for each in choices] == ["Entry", "IdempotencyRefusal"]


@pytest.mark.parametrize("above", [True, False])
def test_function_views(mount, above):
    def ping(request):
        return create(request)

    view = idempotent(api_view(["POST"])(ping)) if above else api_view(["POST"])(idempotent(ping))
    mount(extend_schema(request=None, responses=EntrySerializer)(view))
    assert len(key_parameters(generate()["paths"]["/x/"]["post"])) == 1


class Documented(Entries):
    """Ledger entries."""


@pytest.mark.parametrize(("base", "expected"), [(Entries, None), (Documented, "Ledger entries.")])
@pytest.mark.parametrize("as_mixin", [True, False])
def test_the_mixin_does_not_describe_the_view(mount, alice, base, expected, as_mixin):
    view = type("View", (*[IdempotentMixin] * as_mixin, base), {})
    view.renderer_classes = [JSONRenderer, BrowsableAPIRenderer]
    mount(view if as_mixin else idempotent(view))
    assert generate()["paths"]["/x/"]["post"].get("description") == expected
    assert alice.send("OPTIONS", "/x/").json()["description"] == ""
    assert b"Protects" not in alice.send("GET", "/x/", headers={"Accept": "text/html"}).content


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "for 24 hours"),
        ({"retention": timedelta(days=30)}, "for 30 days"),
        ({"retention": timedelta(hours=1)}, "for 1 hour "),
        ({"retention": timedelta(minutes=90)}, "for 90 minutes"),
        ({"retention": timedelta(seconds=1.5)}, "for 1.5 seconds"),
        ({"retention": None}, "never expires"),
    ],
)
def test_the_retention_is_stated(mount, fields, words):
    mount(idempotent(presets.IETF, **fields)(type("View", (Entries,), {})))
    (key,) = key_parameters(generate()["paths"]["/x/"]["post"])
    assert words in key["description"]


def test_a_webhook_is_never_said_to_be_gone():
    paths = generate()["paths"]
    assert "410" in paths["/transfers/"]["post"]["responses"]
    assert "410" not in paths["/webhooks/deposits/"]["post"]["responses"]


def test_the_mixin_gives_a_view_no_description():
    class Undocumented(IdempotentMixin, APIView):
        pass

    assert get_doc(Undocumented) == ""
