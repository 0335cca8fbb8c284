import json
from typing import Any, TypedDict

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ..._views.checks import faults_of
from ..._views.routes import Route, Write, project_writes

# What the table's KEY column says for each value of a row's "required".
_KEY_COLUMN = {True: "required", False: "optional", "conditional": "conditional", None: ""}


class _Row(TypedDict):
    """One write method of one route, as --json prints it."""

    route: str
    method: str
    name: str | None
    view: str
    status: str
    mode: str | None
    required: bool | str | None


class Command(BaseCommand):
    help = "Lists every route's write methods, and how each is protected."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print one JSON array.")
        parser.add_argument(
            "--fail-on-unprotected",
            action="store_true",
            help="Exit with status 1 if a write is neither protected nor exempt.",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        rows = [_row(route, write) for route, write in project_writes()]
        if options["json"]:
            self.stdout.write(json.dumps(rows, indent=2))
        else:
            self.stdout.write(_table(rows))
        unprotected = [row for row in rows if row["status"] == "unprotected"]
        if unprotected and options["fail_on_unprotected"]:
            raise CommandError(f"{len(unprotected)} write(s) are neither protected nor exempt.")


def _row(route: Route, write: Write) -> _Row:
    row: _Row = {
        "route": f"/{route.path}",
        "method": write.method,
        "name": route.name if route.url_name else None,
        "view": _view_name(write),
        "status": _status(route, write),
        "mode": None,
        "required": None,
    }
    policy = write.table.policy(write.method)
    if policy and row["status"] == "protected":
        row["mode"] = policy.mode
        row["required"] = "conditional" if callable(policy.required) else policy.required
    return row


def _view_name(write: Write) -> str:
    # A view may be a `functools.partial`, or a callable object that has no name of its own.
    view = getattr(write.source, "func", write.source)
    name = getattr(view, "__name__", type(view).__name__)
    return f"{view.__module__}.{name}"


def _status(route: Route, write: Write) -> str:
    if write.table.policy(write.method):
        return "unprotected" if faults_of(write) else "protected"
    # A method that has an entry but no policy was exempted.
    if write.method in write.table.entries or route.is_excluded:
        return "exempt"
    return "unprotected"


def _table(rows: list[_Row]) -> str:
    table = [("METHOD", "ROUTE", "NAME", "PROTECTION", "KEY")]
    for row in rows:
        name = row["name"] or row["view"]
        protection = row["mode"] or row["status"]
        table.append((row["method"], row["route"], name, protection, _KEY_COLUMN[row["required"]]))
    columns = zip(*table, strict=True)
    widths = [max(len(cell) for cell in column) for column in columns]
    lines = []
    for cells in table:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)
