"""Which functions have calls that are due.

A *lane* is the calls of one function, in one queue and one table. A worker takes from each lane
apart, so that no function's backlog is in another's way.
"""

from collections.abc import Collection
from typing import NamedTuple

from django.db import connections

from .._clock import UtcNow
from .._phases import CallPhase, in_call_phase
from ..models import QueuedCall, QueuedCallQuerySet

_TABLE = QueuedCall._meta.db_table

# Each statement skips along the index from lane to lane, so the number of calls costs nothing.
_ON_POSTGRESQL = f"""
WITH RECURSIVE lanes AS (
    (SELECT queue, name, next_try_at FROM {_TABLE} ORDER BY 1, 2, 3 LIMIT 1)
    UNION ALL
    SELECT following.* FROM lanes, LATERAL (
        SELECT queue, name, next_try_at FROM {_TABLE}
        WHERE (queue, name) > (lanes.queue, lanes.name) ORDER BY 1, 2, 3 LIMIT 1
    ) following
)
SELECT name, queue, next_try_at <= statement_timestamp() FROM lanes
"""
_ON_MYSQL = f"""
SELECT name, queue, min(next_try_at) <= UTC_TIMESTAMP(6) FROM {_TABLE} GROUP BY queue, name
"""
_ON_SQLITE = f"""
WITH RECURSIVE queues(queue) AS (
    SELECT min(queue) FROM {_TABLE}
    UNION ALL
    SELECT (SELECT min(queue) FROM {_TABLE} WHERE queue > queues.queue)
    FROM queues WHERE queue IS NOT NULL
), lanes(queue, name) AS (
    SELECT queue, (SELECT min(name) FROM {_TABLE} WHERE queue = queues.queue) FROM queues
    UNION ALL
    SELECT queue, (SELECT min(name) FROM {_TABLE} WHERE queue = lanes.queue AND name > lanes.name)
    FROM lanes WHERE name IS NOT NULL
)
SELECT name, queue,
    (SELECT min(next_try_at) FROM {_TABLE} WHERE queue = lanes.queue AND name = lanes.name)
        <= strftime('%Y-%m-%d %H:%M:%f', 'now')
FROM lanes WHERE name IS NOT NULL
"""
_LANES = {"postgresql": _ON_POSTGRESQL, "mysql": _ON_MYSQL, "sqlite": _ON_SQLITE}


class Lane(NamedTuple):
    alias: str
    # The schema that has the table. Empty without django-tenants.
    schema: str
    name: str
    queue: str

    def due_calls(self) -> QueuedCallQuerySet:
        calls = calls_in(self.alias).filter(name=self.name, queue=self.queue, due_at__lte=UtcNow())
        return calls.order_by("due_at")


def calls_in(alias: str) -> QueuedCallQuerySet:
    return QueuedCallQuerySet(QueuedCall, using=alias)


def due_lanes(alias: str, schema: str, queues: Collection[str] = ()) -> list[Lane]:
    """The connection must be in that schema. With `queues`, it gives only theirs."""
    lanes = [lane for lane, is_due in _lanes(alias, schema) if is_due]
    if not queues:
        return lanes
    return [lane for lane in lanes if lane.queue in as_stored(queues)]


def all_lanes(alias: str) -> list[Lane]:
    """Those in the connection's present schema that have any call."""
    return [lane for lane, _is_due in _lanes(alias, "")]


def _lanes(alias: str, schema: str) -> list[tuple[Lane, bool | None]]:
    connection = connections[alias]
    with connection.cursor() as cursor:
        cursor.execute(_LANES[connection.vendor])
        rows = cursor.fetchall()
    return [(Lane(alias, schema, name, queue), is_due) for name, queue, is_due in rows]


def in_index_order(
    calls: QueuedCallQuerySet, phase: CallPhase, lanes: Collection[Lane]
) -> list[QueuedCallQuerySet]:
    """These lanes' calls in a phase, in parts that an index finds without reading other calls."""
    calls = calls.filter(in_call_phase(phase))
    if phase == CallPhase.GIVEN_UP:
        return [calls.filter(name=lane.name, queue=lane.queue).order_by() for lane in lanes]
    names = sorted({lane.name for lane in lanes})
    if phase == CallPhase.RUNNING:
        return [calls.filter(name__in=names).order_by("report_by")]
    return [calls.filter(name=name).order_by("failing_since", "due_at") for name in names]


def as_stored(queues: Collection[str]) -> set[str]:
    """The calls of a function that names no queue belong to "default"."""
    return {*queues, ""} if "default" in queues else set(queues)
