"""An editor can stand in for the reference."""

import ast
import inspect
from importlib import import_module
from textwrap import dedent

import pytest

from tests.support.servers import ROOT

PUBLIC_MODULES = [
    "django_idempotency",
    *(f"django_idempotency.{path.stem}" for path in ROOT.glob("django_idempotency/[a-z]*.py")),
]


def is_ours(thing):
    is_code = inspect.isfunction(thing) or inspect.isclass(thing)
    return is_code and thing.__module__.startswith("django_idempotency")


def public_things():
    for module in map(import_module, PUBLIC_MODULES):
        for thing in (getattr(module, name) for name in getattr(module, "__all__", ())):
            if is_ours(thing):
                yield thing
            if is_ours(thing) and inspect.isclass(thing):
                yield from own_methods_of(thing)


def own_methods_of(cls):
    """Without those that a framework's base class has, and documents."""
    for name, member in vars(cls).items():
        function = member.fget if isinstance(member, property) else member
        is_inherited = any(hasattr(base, name) for base in cls.__bases__)
        if name.startswith("_") or is_inherited:
            continue
        if inspect.isfunction(function) and is_ours(function):
            yield function


def docstring_of(thing):
    """As it is in the source, which is what an editor reads."""
    [definition] = ast.parse(dedent(inspect.getsource(thing))).body
    return ast.get_docstring(definition) or ""


def arguments_of(thing):
    if thing.__qualname__.startswith("IdempotencySchemaMixin"):
        return []  # Only drf-spectacular makes and calls it.
    if inspect.isclass(thing):
        names = inspect.get_annotations(thing) if not hasattr(thing, "_meta") else ()
    else:
        names = inspect.signature(thing).parameters
    return [name for name in names if name not in ("self", "cls") and not name.startswith("_")]


@pytest.mark.any_database
def test_each_public_function_and_class_explains_its_arguments():
    things = list(public_things())
    assert len(things) > 60
    gaps = []
    for thing in things:
        docstring = docstring_of(thing)
        if not docstring:
            gaps.append(thing.__qualname__)
        unexplained = [name for name in arguments_of(thing) if name not in docstring]
        gaps += [f"{thing.__qualname__}({name})" for name in unexplained]
    assert not gaps, ", ".join(gaps)
