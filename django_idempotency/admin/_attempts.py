"""Which attempt the operator saw.

A key can be released, retried and stuck again while a page stays open. So every tick, link and
form that leads to a decision carries the name of an attempt, and is refused if that has changed.
"""

from typing import Any


def name_of(record: Any) -> str:
    """A freed key gets a new command id, so that names the attempt."""
    return str(record.command_id)


def command_id_in(name: str) -> str:
    return name


def is_current(record: Any, name: str) -> bool:
    return name_of(record) == name.lower()
