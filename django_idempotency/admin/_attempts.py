"""Which attempt the operator saw.

A key can be released, retried and stuck again while a page stays open. So every tick, link and
form that leads to a decision carries the name of an attempt, and is refused if that has changed.
"""

from typing import Any

from ..models import State


def name_of(record: Any) -> str:
    """A freed key gets a new command id, so that names the attempt.

    The name also says if its worker had yet to report back. One that has done so since was alive
    while the operator looked for its effect.
    """
    return str(record.command_id) + (".running" if record.state == State.RUNNING else "")


def command_id_in(name: str) -> str:
    return name.partition(".")[0]


def is_current(record: Any, name: str) -> bool:
    return name.lower() in (name_of(record), str(record.command_id))
