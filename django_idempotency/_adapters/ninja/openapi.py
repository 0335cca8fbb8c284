"""Shows the key and the refusals in ninja's document, which merges in `openapi_extra`."""

import copy
from typing import Any

from ..._http import openapi as additions
from ..marks import FunctionView, policy_for


def describe(operation: Any) -> None:
    view = FunctionView(operation.view_func)
    policies = [policy for method in operation.methods if (policy := policy_for(view, method))]
    if not policies:
        return
    policy = policies[0]
    # The project's own dictionary may be shared with other operations.
    extra = operation.openapi_extra = copy.deepcopy(operation.openapi_extra or {})
    if str(policy.dialect.key_header).lower() not in _declared_headers(operation):
        additions.add_key(extra, policy)
    if len(policies) < len(operation.methods):  # Ninja gives all its methods one description.
        for parameter in extra.get("parameters", ()):
            if parameter.get("name") == policy.dialect.key_header:
                parameter["required"] = False

    declared = [str(status) for status in operation.response_models if status is not ...]
    responses = {str(status): each for status, each in extra.get("responses", {}).items()}
    left_to_ninja = [
        responses.setdefault(status, {}) for status in declared if status not in responses
    ]
    for status, response in responses.items():
        if "$ref" not in response and additions.is_stored(status, policy):
            additions.add_replay_headers(response, policy)
    additions.add_refusals(responses, policy, lambda schema: schema)
    for response in left_to_ninja:
        for content in response.get("content", {}).values():
            del content["schema"]  # Ninja would blend it with the declared one.
    extra["responses"] = {
        int(status) if status.isdigit() else status: each for status, each in responses.items()
    }


def _declared_headers(operation: Any) -> set[str]:
    return {
        (field.alias or name).lower()
        for model in operation.models
        if model.__ninja_param_source__ == "header"
        for name, field in model.model_fields.items()
    }
