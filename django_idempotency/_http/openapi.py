"""What protection adds to an operation in an OpenAPI document, whichever library writes it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, cast

from django.http import HttpRequest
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
_SECONDS_IN = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string"}


def add_key(operation: _Json, policy: Policy) -> None:
    name = policy.dialect.key_header
    if policy.key_from or name is None:
        return
    parameters = operation.setdefault("parameters", [])
    declared = [each["name"].lower() for each in parameters if each.get("in") == "header"]
    if name.lower() in declared:
        return
    pattern = f"(?:{policy.key_format.pattern})"
    if policy.dialect.quoted_key:
        pattern = f'(?:{pattern}|"{pattern}")'
    schema = {"type": "string", "pattern": f"^{pattern}$"}
    if policy.key_format == keys.ANY_UUID and not policy.dialect.quoted_key:
        schema["format"] = "uuid"
    # The key has no example, since an API console would send that one for everyone.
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
    unit = _unit_for(retention)
    count = retention.total_seconds() / _SECONDS_IN[unit]
    return f"A key is kept for {count:.12g} {unit}{pluralize(count)} after its request completes."


def _unit_for(retention: timedelta) -> str:
    """The largest unit that gives a whole number."""
    if retention == timedelta(days=1):
        return "hour"  # Nobody takes "24 hours" for a calendar day.
    for unit, seconds in _SECONDS_IN.items():
        if retention.total_seconds() % seconds == 0:
            return unit
    return "second"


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
    """Add a response for each refusal that the policy can give.

    `refer_to` gets the schema of their bodies, and returns what is to stand for it.
    """
    dialect = policy.dialect
    samples = list(_sample_refusals(policy))
    bodies = {refusal.code: dict(refusals.body(refusal, dialect)) for refusal in samples}
    # The schema covers impossible refusals too, so that all views of a dialect can share it.
    reference = refer_to(_shape(list(bodies.values())))
    possible = [refusal for refusal in samples if _can_happen(refusal, policy)]

    for status in sorted({refusal.status for refusal in possible}):
        cases = [refusal for refusal in possible if refusal.status == status]
        description = " ".join(refusal.message for refusal in cases)
        response = responses.setdefault(str(status), {"description": description})
        if "$ref" in response:
            continue
        examples = {refusal.code: {"value": bodies[refusal.code]} for refusal in cases}
        _add_content(response, dialect.refusal_content_type, dict(reference), examples)
        for refusal in cases:
            for name in refusals.headers(refusal, dialect):
                _add_header(response, name, "Says whether or when to retry with the same key.")


def _can_happen(refusal: Refusal, policy: Policy) -> bool:
    if refusal.code == KeyRequired.code:
        return bool(policy.required)
    if refusal.code == Indeterminate.code:
        return policy.mode != "receipt"
    if refusal.code == ResultGone.code:
        return not policy._status_suffices
    return True


def _add_content(response: _Json, media_type: str, schema: _Json, examples: _Json) -> None:
    contents = response.setdefault("content", {})
    if media_type not in contents:
        contents[media_type] = {"schema": schema, "examples": examples}
        return
    declared = contents[media_type].get("schema")
    if declared:
        contents[media_type]["schema"] = {"anyOf": [declared, schema]}


def _sample_refusals(policy: Policy) -> Iterator[Refusal]:
    header_name = None if policy.key_from else policy.dialect.key_header
    row = Row(
        phase="", mode="", method="POST", path="/", request_id=_SAMPLE_ID, response_status=200
    )
    # Wording a refusal reads only these attributes of a request.
    request = SimpleNamespace(method=row.method, path=row.path, headers=_SAMPLE_HEADERS)
    for refused in (
        keys.key_required(header_name),
        keys.key_invalid(policy.key_format),
        Conflict(),
        ResultGone(),
        InProgress(),
        Indeterminate(),
        Unavailable(),
    ):
        yield refusals.word(refused, row, policy.dialect, _SAMPLE_ID, cast(HttpRequest, request))


def _shape(samples: list[Any]) -> _Json:
    """The schema that these values have in common."""
    if all(isinstance(sample, Mapping) for sample in samples):
        return _object_shape(samples)
    if all(isinstance(sample, list) for sample in samples):
        items = [item for sample in samples for item in sample]
        return {"type": "array", "items": _shape(items) if items else {}}
    json_types = {_JSON_TYPES.get(type(sample)) for sample in samples}
    if len(json_types) > 1 or None in json_types:
        return {}
    return {"type": json_types.pop()}


def _object_shape(samples: list[Mapping[str, Any]]) -> _Json:
    names = dict.fromkeys(name for sample in samples for name in sample)
    properties = {}
    required = []
    for name in names:
        values = [sample[name] for sample in samples if name in sample]
        properties[name] = _shape(values)
        if len(values) == len(samples):
            required.append(name)
    schema: _Json = {"type": "object", "properties": properties}
    if required:
        schema["required"] = required
    return schema
