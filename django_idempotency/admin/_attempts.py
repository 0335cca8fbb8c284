"""Which attempt the operator saw.

A key can be released, retried and stuck again while a page stays open. So every tick, link and
form that leads to a decision carries the name of an attempt, and is refused if that has changed.
"""

from typing import Any

from ..models import State


def name_of(record: Any) -> str:
    """A freed key gets a new command id. A resumable record keeps its own, so it adds its token.

    The name also says how far its worker had got. One that has reported back or begun a step since
    was alive while the operator looked for its effect.
    """
    token = f".{record.lease}.{len(record.step_names or ())}" if record.lease else ""
    return f"{record.command_id}{token}" + (".running" if record.state == State.RUNNING else "")


def command_id_in(name: str) -> str:
    return name.partition(".")[0]


def is_current(record: Any, name: str) -> bool:
    is_only_attempt = not record.lease and name.lower() == str(record.command_id)
    return is_only_attempt or name.lower() == name_of(record)
