"""The central objects have their types. Strict mode fails on an `ignore` that hides no error."""

from django_idempotency._engine.attempt import Attempt
from django_idempotency._http.adapter import Adapter
from django_idempotency.models import Record


def misspellings(adapter: Adapter, attempt: Attempt) -> None:
    print(adapter.required_policy.retension)  # type: ignore[attr-defined]
    print(attempt.operation.rules.retension)  # type: ignore[attr-defined]
    print(Record.objects.interrupted().get().step_nam)  # type: ignore[attr-defined]
    Record.objects.with_phase().interupted()  # type: ignore[attr-defined]
    if attempt.ending.row:
        print(attempt.ending.row.comand_id)  # type: ignore[attr-defined]
    if attempt.services.steps:
        print(attempt.services.steps.have_began)  # type: ignore[attr-defined]


def the_operation_is_frozen(attempt: Attempt) -> None:
    attempt.operation.digest = ""  # type: ignore[misc]
