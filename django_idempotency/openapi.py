"""Documents protected operations in a drf-spectacular schema. Needs the `openapi` extra."""

from __future__ import annotations

import copy
import json
import zlib
from functools import partial
from typing import Any

from django.urls import get_resolver
from django.views import View
from drf_spectacular import openapi
from drf_spectacular.plumbing import ComponentRegistry, ResolvedComponent

from ._http import openapi as additions
from ._http.policy import Policy
from ._text import is_json
from ._views.routes import routes_in
from ._views.tables import TABLE, Table, class_table, table_of

__all__ = ["AutoSchema", "IdempotencySchemaMixin"]

_Json = dict[str, Any]

_UUID = {"type": "string", "format": "uuid"}


class IdempotencySchemaMixin:
    """Adds the key's header, the replay headers and the refusals to each protected operation.

    If you have an `AutoSchema` of your own, put this first among its bases. Whatever you have
    declared stays.
    """

    # drf-spectacular's AutoSchema sets these.
    view: Any
    method: str
    registry: ComponentRegistry

    def get_operation(self, path: str, path_regex: str, *args: Any, **kwargs: Any) -> _Json | None:
        """Return drf-spectacular's operation, with our additions if its method is protected."""
        operation = super().get_operation(path, path_regex, *args, **kwargs)  # type: ignore[misc]
        policy = _table(self.view, path_regex).policy(self.method)
        if not operation or policy is None:
            return operation
        # Parts of it can be the user's own dictionaries, shared with other operations.
        operation = copy.deepcopy(operation)
        additions.add_key(operation, policy)
        responses = operation.setdefault("responses", {})
        for status, response in responses.items():
            if "$ref" not in response and additions.is_stored(str(status), policy):
                additions.add_replay_headers(response, policy)
                if str(status).startswith("2"):
                    _add_meta(response, policy, self.registry)
        is_default = policy.dialect.refusal_body is None
        register = partial(_register, registry=self.registry, is_default=is_default)
        additions.add_refusals(responses, policy, register)
        return operation


class AutoSchema(IdempotencySchemaMixin, openapi.AutoSchema):
    """drf-spectacular's `AutoSchema`, which also documents idempotency keys.

    Set REST_FRAMEWORK["DEFAULT_SCHEMA_CLASS"] to "django_idempotency.openapi.AutoSchema".
    """


def _table(view: View, path_regex: str) -> Table:
    if hasattr(view, TABLE):
        return getattr(view, TABLE)
    # `protect` cannot hand its table to a view whose `__init__` is the project's own.
    if type(view).__init__ is not View.__init__:
        for route in routes_in(get_resolver().url_patterns):
            is_same_path = route.path.replace("^", "") == path_regex.replace("^", "")
            if is_same_path and getattr(route.callback, "cls", None) is type(view):
                return table_of(route.callback)
    return class_table(type(view), getattr(view, "action_map", None), vars(view))


def _add_meta(response: _Json, policy: Policy, registry: ComponentRegistry) -> None:
    if policy.mode != "receipt" or not policy.dialect.meta_command_id:
        return
    for media_type, content in response.get("content", {}).items():
        schema = content.get("schema", {})
        resolved = _resolved(schema, registry)
        has_own_meta = "meta" in resolved.get("properties", {})
        if is_json(media_type) and resolved.get("type") == "object" and not has_own_meta:
            meta = {"type": "object", "properties": {"command_id": dict(_UUID)}}
            addition = {"type": "object", "properties": {"meta": meta}}
            content["schema"] = {"allOf": [schema, addition]}


def _resolved(schema: _Json, registry: ComponentRegistry) -> _Json:
    """The component that a `$ref` names, or else the schema itself."""
    name = schema.get("$ref", "").rpartition("/")[2]
    if not name:
        return schema
    return registry.build({}).get("schemas", {}).get(name, {})


def _register(schema: _Json, registry: ComponentRegistry, *, is_default: bool) -> _Json:
    name = "IdempotencyRefusal"
    if not is_default:
        # A dialect has no name, so a checksum of its schema tells its component from the others.
        checksum = zlib.crc32(json.dumps(schema).encode())
        name += f"{checksum:08X}"
    component = ResolvedComponent(name, ResolvedComponent.SCHEMA, schema, object=name)
    registry.register_on_missing(component)
    return component.ref
