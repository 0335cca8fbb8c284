"""The INSERT of a queued call."""

from datetime import datetime, timedelta
from typing import NamedTuple

from django.db import connections

from .._clock import UtcNow
from .._engine.postgres import interval
from ..models import QueuedCall

# It is written out, since the ORM takes longer to build it than the server to run it.
_ON_POSTGRESQL = f"""
INSERT INTO {QueuedCall._meta.db_table} (
    id, name, queue, key, digest, parent_id, module, schema_name, arguments, line,
    attempts, failure, handovers,
    created_at, waiting_since,
    next_try_at, hand_over_at
) VALUES (
    %(id)s, %(name)s, %(queue)s, %(key)s, %(digest)s, %(parent_id)s, %(module)s, %(schema_name)s,
    %(arguments)s, %(line)s,
    0, '', %(handovers)s,
    statement_timestamp(), coalesce(%(waiting_since)s, statement_timestamp()),
    statement_timestamp() + %(delay)s::interval, statement_timestamp() + %(hand_over_in)s::interval
)
"""


class Times(NamedTuple):
    delay: timedelta
    hand_over_in: timedelta
    # None for now.
    waiting_since: datetime | None


def insert(alias: str, columns: dict[str, str | None], times: Times) -> None:
    connection = connections[alias]
    if connection.vendor == "postgresql":
        of_times = {
            "delay": interval(times.delay),
            "hand_over_in": interval(times.hand_over_in),
            "waiting_since": times.waiting_since,
        }
        with connection.cursor() as cursor:
            cursor.execute(_ON_POSTGRESQL, {**columns, **of_times})
        return
    call = QueuedCall(
        **columns,
        created_at=UtcNow(),
        waiting_since=times.waiting_since or UtcNow(),
        due_at=UtcNow() + times.delay if times.delay else UtcNow(),
        hand_over_at=UtcNow() + times.hand_over_in if times.hand_over_in else UtcNow(),
    )
    # Unlike save(), this is one statement, and hands nothing to the project's receivers.
    QueuedCall.objects.using(alias).bulk_create([call])
