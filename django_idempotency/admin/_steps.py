"""The steps of a resumable operation, as its pages list them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from django.http import HttpRequest

from ..models import UNRESOLVED, Record
from . import _display

if TYPE_CHECKING:
    from ._pages import ConsoleAdmin


class Step(NamedTuple):
    name: str
    is_waived: bool
    # A step that was released, or that had no effect, has left only its name.
    record: Any = None
    url: str = ""

    @property
    def needs_a_person(self) -> bool:
        return bool(self.record) and _display.condition(self.record) in _display.WAITING

    @property
    def shown(self) -> dict[str, Any]:
        return _display.subject(self.record) if self.record else {}


def listed(console: ConsoleAdmin, request: HttpRequest, operation: Any) -> list[Step]:
    """In the order in which they began."""
    if not isinstance(operation, Record):
        return []
    found = {each.step_name: each for each in _records(operation)}
    waived = operation.waived_steps or ()
    return [
        Step(name, name in waived, record, console.link_to(request, record) if record else "")
        for name in operation.step_names or ()
        for record in [found.get(name)]
    ]


def in_the_way(operation: Any) -> Any:
    """The step that has to end, or be settled, before anyone decides about its operation."""
    unresolved = (each for each in _records(operation) if each.state in UNRESOLVED)
    # A resumable step that may still be resumed goes wherever its operation goes.
    return next(
        (each for each in unresolved if not (each.resume_until and each.resume_until > each.now)),
        None,
    )


def _records(operation: Any) -> Any:
    if not operation.step_names:
        return ()
    return _display.for_display(operation.steps).defer("response_body")
