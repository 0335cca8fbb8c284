"""The files in `rows/`: a line for each case, and below it one for each row that it left.

A row has its raw values, less those that are its column's default. Times are in seconds from
the moment of capture.
"""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path

TABLES = ("record", "reconciliation", "queuedcall")


@dataclass
class Case:
    target: str  # A view or a function of the project.
    state: str = "completed"
    request: str = "plain"
    encrypted: bool = False
    queued: bool = False  # If so, the target is a function, and the state is that of its call.
    key: str = field(default="", repr=False)
    downstream_key: str = field(default="", repr=False)
    step_keys: dict = field(default_factory=dict, repr=False)  # From `downstream_key()`, by step.
    answer: dict | None = field(default=None, repr=False)  # None if the first attempt gave none.
    replay: dict | None = field(default=None, repr=False)  # The release's, if not that answer.
    rows: dict = field(default_factory=lambda: {table: [] for table in TABLES}, repr=False)

    @property
    def command_id(self):
        return next(row["command_id"] for row in self.rows["record"] if "step_name" not in row)


def read(release):
    """The requests and the direct calls."""
    return [case for case in read_all(release) if not case.queued]


def read_queued(release):
    return [case for case in read_all(release) if case.queued]


def read_all(release):
    cases = []
    for line in _file(release).read_text("utf-8").splitlines():
        [(kind, values)] = json.loads(line).items()
        if kind == "case":
            cases.append(Case(**values))
        else:
            cases[-1].rows[kind].append(values)
    return cases


def write(release, cases):
    lines = []
    for case in cases:
        lines.append({"case": {k: v for k, v in vars(case).items() if v and k != "rows"}})
        lines += [{table: row} for table, rows in case.rows.items() for row in rows]
    text = "".join(json.dumps(line, ensure_ascii=False, default=str) + "\n" for line in lines)
    _file(release).write_text(text, "utf-8")


def as_row(instance, moment):
    values = ((column, getattr(instance, column.name)) for column in instance._meta.fields)
    return {c.name: _encoded(value, moment) for c, value in values if value != c.get_default()}


def as_instance(model, row, moment):
    return model(**{name: _decoded(model, name, value, moment) for name, value in row.items()})


def _file(release):
    return Path(__file__).parent / "rows" / f"{release.version}.jsonl"


def _encoded(value, moment):
    match value:
        case datetime():
            return round((value - moment).total_seconds(), 3)
        case timedelta():
            return value.total_seconds()
        case bytes() | memoryview():
            try:
                return bytes(value).decode()
            except UnicodeDecodeError:
                return {"base64": b64encode(value).decode()}
    return value


def _decoded(model, name, value, moment):
    match model._meta.get_field(name).get_internal_type():
        case "DateTimeField":
            return moment + timedelta(seconds=value)
        case "DurationField":
            return timedelta(seconds=value)
        case "BinaryField":
            return value.encode() if isinstance(value, str) else b64decode(value["base64"])
    return value
