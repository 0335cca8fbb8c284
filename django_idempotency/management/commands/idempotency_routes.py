import json
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from ..._views.checks import faults_of
from ..._views.routes import Route, Write, project_writes

_KEY = {True: "required", False: "optional", "conditional": "conditional", None: ""}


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
        self.stdout.write(json.dumps(rows, indent=2) if options["json"] else _table(rows))
        unprotected = sum(row["status"] == "unprotected" for row in rows)
        if unprotected and options["fail_on_unprotected"]:
            raise CommandError(f"{unprotected} write(s) are neither protected nor exempt.")


def _row(route: Route, write: Write) -> dict[str, Any]:
    source = getattr(write.source, "func", write.source)
    row: dict[str, Any] = {
        "route": f"/{route.path}",
        "method": write.method,
        "name": route.name if route.url_name else None,
        "view": f"{source.__module__}.{getattr(source, '__name__', type(source).__name__)}",
        "status": _status(route, write),
        "mode": None,
        "required": None,
    }
    if row["status"] == "protected" and (policy := write.table.policy(write.method)):
        row["mode"] = policy.mode
        row["required"] = "conditional" if callable(policy.required) else policy.required
    return row


def _status(route: Route, write: Write) -> str:
    if write.table.policy(write.method):
        return "unprotected" if faults_of(write) else "protected"
    return "exempt" if write.method in write.table.entries or route.is_excluded else "unprotected"


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [("METHOD", "ROUTE", "NAME", "PROTECTION", "KEY")]
    for row in rows:
        name, protection = row["name"] or row["view"], row["mode"] or row["status"]
        lines.append((row["method"], row["route"], name, protection, _KEY[row["required"]]))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
