"""What protection adds to an operation in an OpenAPI document, whichever library writes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from django.template.defaultfilters import pluralize

from .. import _settings
from .._engine.rows import Row
from ..exceptions import Conflict, Indeterminate, InProgress, ResultGone, Unavailable
from . import keys, refusals
from .policy import Policy
from .refusals import KeyRequired, Refusal
from .stored_responses import COMMAND_ID_HEADER

_Json = dict[str, Any]

_SAMPLE_ID = "0193f1a2-7c3e-7b10-9d42-5a6b7c8d9e0f"
# A dialect that echoes a trace would otherwise invent one, and the schema would never repeat.
_SAMPLE_HEADERS = {"traceparent": f"00-{_SAMPLE_ID.replace('-', '')}-9d425a6b7c8d9e0f-00"}
_UNITS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def add_key(operation: _Json, policy: Policy) -> None:
    name = policy.dialect.key_header
    if policy.key_from or name is None:
        return
    parameters = operation.setdefault("parameters", [])
    if any(
        each.get("in") == "header" and each["name"].lower() == name.lower() for each in parameters
    ):
        return
    pattern = f"(?:{policy.key_format.pattern})"
    if policy.dialect.quoted_key:
        pattern = f'(?:{pattern}|"{pattern}")'
    schema = {"type": "string", "pattern": f"^{pattern}$"}
    if policy.key_format == keys.ANY_UUID and not policy.dialect.quoted_key:
        schema["format"] = "uuid"
    # No example: an API console would send the same key for everyone.
    parameters.append(
        {
            "in": "header",
            "name": name,
            "required": policy.required is True,
            "schema": schema,
            "description": f"Names this operation: {policy.key_format.description}. "
            "Send the same key with every retry, and a new one for each new operation. "
            + _expiry(policy.retention),
        }
    )


def _expiry(retention: timedelta | None) -> str:
    if retention is None:
        return "A key never expires."
    seconds = retention.total_seconds()
    # One day reads as 24 hours, which no one takes for a calendar day.
    whole = (unit for unit, size in _UNITS.items() if seconds % size == 0)
    unit = "hour" if retention == timedelta(days=1) else next(whole, "second")
    count = seconds / _UNITS[unit]
    return f"A key is kept for {count:.12g} {unit}{pluralize(count)} after its request completes."


def is_stored(status: str, policy: Policy) -> bool:
    if status.startswith("4"):
        return policy.mode != "receipt" or bool(policy.commit_client_errors)
    return status.startswith(("2", "3"))


def add_replay_headers(response: _Json, policy: Policy) -> None:
    dialect = policy.dialect
    _add_header(response, dialect.replay_header, "`true` if this is a stored response.")
    id_header = dialect.request_id_header or _settings.request_id_header()
    _add_header(response, id_header, "Names this attempt.")
    if dialect.echo_key and dialect.key_header:
        _add_header(response, dialect.key_header, "The request's key.")
    if dialect.original_request_header:
        _add_header(response, dialect.original_request_header, "Names the attempt that ran.")
    if policy.mode == "receipt":
        _add_header(response, COMMAND_ID_HEADER, "Names the receipt.")


def _add_header(response: _Json, name: str, description: str) -> None:
    headers = response.setdefault("headers", {})
    if name.lower() not in map(str.lower, headers):
        headers[name] = {"description": description, "schema": {"type": "string"}}


def add_refusals(responses: _Json, policy: Policy, refer_to: Callable[[_Json], _Json]) -> None:
    dialect = policy.dialect
    samples = {
        refusal.code: (refusal, dict(refusals.body(refusal, dialect)))
        for refusal in _sample_refusals(policy)
    }
    shape = _shape([body for _, body in samples.values()])
    reference = refer_to(shape)
    media_type = dialect.refusal_content_type
    if not policy.required:
        del samples[KeyRequired.code]
    if policy.mode == "receipt":
        del samples[Indeterminate.code]
    if policy._status_suffices:
        del samples[ResultGone.code]

    for status in sorted({refusal.status for refusal, _ in samples.values()}):
        cases = [(refusal, body) for refusal, body in samples.values() if refusal.status == status]
        description = " ".join(refusal.message for refusal, _ in cases)
        response = responses.setdefault(str(status), {"description": description})
        if "$ref" in response:
            continue
        contents = response.setdefault("content", {})
        if media_type not in contents:
            examples = {refusal.code: {"value": body} for refusal, body in cases}
            contents[media_type] = {"schema": dict(reference), "examples": examples}
        elif declared := contents[media_type].get("schema"):
            contents[media_type]["schema"] = {"anyOf": [declared, dict(reference)]}
        for refusal, _ in cases:
            for name in refusals.headers(refusal, dialect):
                _add_header(response, name, "Says whether or when to retry with the same key.")


def _sample_refusals(policy: Policy) -> Iterator[Refusal]:
    name = None if policy.key_from else policy.dialect.key_header
    row = Row("", "", method="POST", path="/", request_id=_SAMPLE_ID, response_status=200)
    request = SimpleNamespace(method=row.method, path=row.path, headers=_SAMPLE_HEADERS)
    of_records = (Conflict, ResultGone, InProgress, Indeterminate, Unavailable)
    of_keys = (keys.key_required(name), keys.key_invalid(policy.key_format))
    for refused in (*of_keys, *(kind() for kind in of_records)):
        yield refusals.word(refused, row, policy.dialect, _SAMPLE_ID, request)


def _shape(samples: list[Any]) -> _Json:
    """The schema that these values have in common."""
    if all(isinstance(sample, Mapping) for sample in samples):
        names = dict.fromkeys(name for sample in samples for name in sample)
        required = [name for name in names if all(name in sample for sample in samples)]
        properties = {
            name: _shape([sample[name] for sample in samples if name in sample]) for name in names
        }
        return {"type": "object", "properties": properties} | (
            {"required": required} if required else {}
        )
    if all(isinstance(sample, list) for sample in samples):
        items = [item for sample in samples for item in sample]
        return {"type": "array", "items": _shape(items) if items else {}}
    kind, *others = {_JSON_TYPES.get(type(sample)) for sample in samples}
    return {"type": kind} if kind and not others else {}
