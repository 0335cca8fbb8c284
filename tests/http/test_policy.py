import dataclasses
from datetime import timedelta
from typing import get_type_hints

import pytest

from django_idempotency import Dialect, KeyFormat, Policy, presets, scopes
from django_idempotency._http.policy import PolicyFields

pytestmark = pytest.mark.any_database


def test_the_default_policy_is_the_reservation_preset():
    assert Policy() == presets.RESERVATION
    assert hash(Policy()) == hash(presets.RESERVATION)


def test_a_policy_is_frozen_and_derived_by_replace():
    with pytest.raises(dataclasses.FrozenInstanceError):
        presets.RECEIPT.required = False
    derived = presets.RECEIPT.replace(methods=["post"])
    assert (derived.methods, derived.mode) == ({"POST"}, "receipt")
    with pytest.raises(TypeError):
        Policy("receipt")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mode", "both"),
        ("methods", "POST"),
        ("methods", []),
        ("methods", ["GET"]),
        ("required", "no"),
        ("key_format", ".*"),
        ("key_from", "id"),
        ("scope", "user"),
        ("fingerprint", b""),
        ("retention", 3600),
        ("retention", timedelta(0)),
        ("retention", timedelta.max),
        ("commit_client_errors", 1),
        ("wait", timedelta(seconds=-1)),
        ("wait", 0),
        ("abandon_after", None),
        ("using", 1),
        ("dialect", "stripe"),
    ],
)
def test_a_bad_field_is_named(name, value):
    with pytest.raises(ValueError, match=f"Policy.{name} must be"):
        Policy(**{name: value})


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: KeyFormat("(", "a key"), "no regular expression"),
        (lambda: KeyFormat(".+", None), "a description"),
        (lambda: Dialect(key_header="Idempotency Key"), "not a header name"),
        (lambda: Dialect(statuses={"conflict": 422}), "is not one of"),
        (lambda: Dialect(statuses={"idempotency_conflict": 200}), "from 400 to 599"),
        (lambda: Dialect().replace(refusal_body={}), "callable"),
        (lambda: scopes.per_header(""), "not a header name"),
        (lambda: scopes.shared(""), "needs a name"),
    ],
)
def test_a_bad_part_of_a_policy_is_explained(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_the_typed_keywords_are_the_fields():
    fields = {name: kind for name, kind in get_type_hints(Policy).items() if name[0] != "_"}
    assert get_type_hints(PolicyFields) == fields
