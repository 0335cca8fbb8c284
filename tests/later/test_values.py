"""Arguments and results that come back with their types."""

import enum
import sys
from collections import OrderedDict, defaultdict
from concurrent.futures import Future
from dataclasses import dataclass, field, make_dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from io import BytesIO
from itertools import starmap
from typing import Any, Literal, NamedTuple

import pytest
from django.db import models
from django.http import QueryDict
from django.utils.safestring import mark_safe
from pydantic import BaseModel, Field, HttpUrl, SecretStr, field_validator

from django_idempotency import current, once, reconciliation
from django_idempotency._calls.registry import registry
from django_idempotency._engine import annotated
from django_idempotency.exceptions import Conflict, ResultGone
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall, Record
from django_idempotency.testing import assert_idempotent

from .functions import charge, receipt, reservation, the_call, two


class Status(enum.StrEnum):
    PAID = "paid"


class Level(enum.Enum):
    HIGH = 1


class Plan(models.TextChoices):
    GOLD = "gold"


class Point(NamedTuple):
    x: int
    y: Decimal


@dataclass(frozen=True)
class Charge:
    amount: int
    status: Status = Status.PAID
    tags: frozenset[str] = frozenset()
    lines: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class Refund:
    amount: int


class Event(BaseModel):
    url: HttpUrl = Field(alias="target")
    at: datetime
    charge: Charge | None = None


class InCents(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def in_cents(cls, amount):
        return amount * 100


class Login(BaseModel):
    password: SecretStr


@dataclass
class Loose:
    value: Any


CHARGE = Charge(10, tags=frozenset("ab"), lines=[Point(1, Decimal("1.10"))])
EVENT = Event(target="https://shop.example/a", at=datetime(2030, 1, 2, tzinfo=UTC), charge=CHARGE)


@pytest.fixture
def echo(monkeypatch):
    """Makes a function whose argument and result have an annotation, and a list of its runs."""
    monkeypatch.setitem(registry, "echo", {})

    def make(annotation, mode="receipt", **options):
        names = {**globals(), "Annotation": annotation, "given": []}
        source = "def echo(key: 'Missing', value: 'Annotation') -> 'Annotation':\n"
        exec(f"{source}  given.append(value)\n  return value", names)
        function = once("echo", key=lambda key, value: key, mode=mode, **options)(names["echo"])
        return function, names["given"]

    return make


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Status, Status.PAID),
        (Level | None, Level.HIGH),
        (Plan, Plan.GOLD),
        (Point, Point(1, Decimal("1.10"))),
        (Charge, CHARGE),
        (dict[str, list[Charge]], {"$type": [CHARGE]}),
        (Event, EVENT),
        (timedelta, timedelta(days=1)),
    ],
)
def test_a_value_comes_back_by_its_annotation(echo, annotation, value):
    function, given = echo(annotation)
    function.later(1, value)
    function.later(2, value=value)
    assert type(value).__name__ not in the_arguments()
    run_due(raise_errors=True)
    for arrived in [*given, function(1, value)]:
        assert arrived == value
        assert type(arrived) is type(value)
    assert len(given) == 2


def the_arguments():
    return "".join(QueuedCall.objects.values_list("arguments", flat=True)).replace('"dict"', "")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (InCents, InCents(amount=5)),
        (Charge | Refund, Refund(5)),
        (Login, Login(password="hunter2")),
        (Loose, Loose(Decimal(1))),
        (Loose, Loose(Status.PAID)),
        (Charge, Charge("hunter2")),
        (Charge, Refund(5)),
        (str, Status.PAID),
    ],
)
def test_a_value_that_would_change_is_refused_without_being_quoted(echo, annotation, value):
    function, _given = echo(annotation)
    with pytest.raises(TypeError, match="cannot be stored") as raised:
        function.later(1, value)
    assert "hunter2" not in str(raised.value)
    assert raised.value.__cause__ is None


@pytest.mark.parametrize(("annotation", "value"), [(Decimal, 5), (int, "5"), (Status, "paid")])
def test_a_plain_value_passes_through_no_adapter(echo, annotation, value):
    function, _given = echo(annotation)
    assert repr(function(1, value)) == repr(function(1, value)) == repr(value)


class Cents(int):
    pass


@pytest.mark.parametrize(
    "value",
    [
        Status.PAID,
        {Status.PAID: 1},
        Point(1, 2),
        CHARGE,
        Cents(5),
        defaultdict(int),
        QueryDict("a=1"),
    ],
)
def test_without_an_annotation_it_is_refused(value):
    with pytest.raises(TypeError, match="cannot be stored"):
        receipt.later(1, value)


def test_choices_and_djangos_own_subclasses_give_their_plain_values(body):
    receipt.later(1, [Plan.GOLD], mark_safe("a"), OrderedDict(a=1))
    run_due()
    assert repr(body.runs[0][0]) == repr((1, ["gold"], "a", {"a": 1}))


def test_without_pydantic_the_message_names_the_extra(echo, monkeypatch):
    annotated._cached_adapter.cache_clear()
    monkeypatch.setitem(sys.modules, "pydantic", None)
    with pytest.raises(TypeError, match=r"django-idempotency\[pydantic\]"):
        echo(Charge)[0].later(1, CHARGE)


def test_a_deploy_may_add_a_field_with_a_default(echo):
    new_fields = [("note", str, ""), ("lines", list, field(default_factory=list))]
    newer = make_dataclass("Refund", [("amount", int), *new_fields])
    echo(Refund)[0](1, Refund(5))
    function, given = echo(newer)
    assert function(1, newer(5)) == newer(5)
    assert given == []
    with pytest.raises(Conflict):
        function(1, newer(5, note="other"))


def test_a_deploy_that_makes_an_argument_unfit_blocks_no_key(echo):
    echo(Refund, "reservation")[0].later(1, Refund(5))
    echo(Event, "reservation")
    run_due()
    assert the_call().failure == "TypeError"
    assert not Record.objects.exists()


def charge_card(charge: Charge) -> Charge:
    return charge


@pytest.mark.parametrize("source", ["the step", "a person, in JSON", "a reconciler"])
def test_a_steps_result_comes_back_by_its_functions_annotation(body, source):
    def time_out(charge: Charge) -> Charge:
        raise TimeoutError

    def act(work):
        return [current().step("charge", work, Charge(5), mode="reservation").status, 1 / 0]

    body.act = lambda: act(charge_card if source == "the step" else time_out)
    with pytest.raises((ZeroDivisionError, TimeoutError)):
        charge(1)
    if source != "the step":
        result = Charge(5) if source == "a reconciler" else {"amount": 5}
        reconciliation.complete(charge.record(1).steps.get(), result=result, note="Found")
    body.act = lambda: (
        current().step("charge", charge_card, Charge(5), mode="reservation") == Charge(5)
    )
    assert charge(1) is True


@pytest.mark.parametrize("function", [reservation, charge])
def test_a_result_that_cannot_be_stored_repeats_no_effect(function, body, caplog):
    body.act = object
    function.later(1)
    run_due()
    assert not QueuedCall.objects.exists()
    assert "object cannot be stored" in caplog.text
    with pytest.raises(ResultGone):
        function(1)
    assert type(function(2)) is object
    assert len(body.runs) == 2


@pytest.mark.parametrize("in_a_step", [False, True])
def test_assert_idempotent_fails_for_it(body, in_a_step):
    body.act = (
        (lambda: bool(current().step("a", object, mode="resumable"))) if in_a_step else object
    )
    with pytest.raises(AssertionError, match="lost to every retry"):
        assert_idempotent(charge, lambda: len(body.runs))


@pytest.mark.parametrize(
    "make",
    [
        Future,
        lambda: (n for n in ()),
        lambda: [object(), Future()],
        lambda: starmap(max, []),
        lambda: Loose(Future()),
    ],
)
def test_work_that_is_not_done_stays_a_failure(function, body, make):
    body.act = make
    with pytest.raises(TypeError, match="has not been done"):
        function(1)
    assert not Record.objects.exclude(completed_at=None)


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def cycle():
    value = []
    value += [value, value]
    return value


@pytest.mark.parametrize("make", [lambda: nested(101), lambda: nested(10_000), cycle])
@pytest.mark.parametrize("way", ["directly", "later", "step"])
def test_arguments_that_are_too_deep_are_refused(body, make, way):
    body.act = lambda: current().step("a", bool, make(), mode="receipt")
    call = {"directly": two, "later": two.later, "step": lambda key, value: charge(key)}[way]
    with pytest.raises(TypeError, match="nested too deeply"):
        call(1, make())


def test_a_file_is_not_read_by_an_attempt_to_store_it(echo):
    function, _given = echo(Any, "reservation", fingerprint=lambda key, value: None)
    assert function(1, BytesIO(b"pdf")).read() == b"pdf"


def test_a_tag_tells_two_classes_apart(echo):
    def tagged(kind):
        return make_dataclass(kind, [("amount", int), ("kind", Literal[kind], kind)])

    payment, refund = tagged("payment"), tagged("refund")
    function, _given = echo(payment | refund)
    assert function(1, refund(5)) == refund(5)
    with pytest.raises(Conflict):
        function(1, payment(5))


def test_a_models_unset_fields_stay_unset(echo):
    function, given = echo(list[Event])
    function.later(1, [Event(target=EVENT.url, at=EVENT.at)])
    run_due(raise_errors=True)
    assert "charge" not in given[0][0].model_dump(exclude_unset=True)


def test_a_persons_result_that_fits_two_classes_is_neither(echo):
    function, _given = echo(Charge | Refund, "reservation")
    function(1, Charge(5))
    Record.objects.update(state="indeterminate")
    reconciliation.complete(function.record(1, None), result=Refund(5), note="Refunded")
    assert function(1, Charge(5)) == {"amount": 5}


def test_a_result_may_be_any_kind_of_dict(body):
    body.act = lambda: defaultdict(int, paid=1)
    assert receipt(1) == receipt(1) == {"paid": 1}
