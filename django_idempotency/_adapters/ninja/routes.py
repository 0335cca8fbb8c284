"""The operations behind a route. Importing this does not import ninja."""

import inspect
from typing import Any, NamedTuple

from ..._http.policy import WRITE_METHODS, Policy
from ..marks import MARKS, FunctionView, policy_for
from ..wrappers import layers


class WriteMethod(NamedTuple):
    method: str
    operation: Any
    # None if the method is exempt or unprotected.
    policy: Policy | None
    exempt: bool


def is_ninja_route(callback: Any) -> bool:
    return getattr(callback, "__module__", None) == "ninja.operation"


def is_routed_to_ninja(request: Any) -> bool:
    return is_ninja_route(getattr(getattr(request, "resolver_match", None), "func", None))


def operations(callback: Any) -> list[Any]:
    """A route's view is a method of the object that has them or, from ninja 1.5, a closure."""
    if not is_ninja_route(callback):
        return []
    *_, view = layers(callback)
    owner = getattr(view, "__self__", None) or inspect.getclosurevars(view).nonlocals.get("self")
    return getattr(owner, "operations", [])


def write_methods(callback: Any) -> list[WriteMethod]:
    """Empty unless the route is ninja's, which repeats a path's route for each operation."""
    found: dict[str, WriteMethod] = {}
    for operation in operations(callback):
        marks = list(getattr(operation.view_func, MARKS, ()))
        exempt = bool(marks) and marks[-1].exempt
        for method in sorted(WRITE_METHODS.intersection(operation.methods)):
            policy = policy_for(FunctionView(operation.view_func), method) if marks else None
            found.setdefault(method, WriteMethod(method, operation, policy, exempt))
    return list(found.values())
