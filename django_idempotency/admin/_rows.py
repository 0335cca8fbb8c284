"""How the console reads rows: those of this tenant only, with the database's time."""

from datetime import datetime
from typing import TypeVar
from uuid import UUID

from django.db.models import QuerySet

from .. import _settings
from .._clock import UtcNow
from .._engine.tenants import seen_from_here
from ..models import QueuedCall, Reconciliation, Record, RecordQuerySet

Row = Record | QueuedCall | Reconciliation
RowT = TypeVar("RowT", bound=Row)
_Rows = TypeVar("_Rows", bound=QuerySet)


def visible(rows: _Rows) -> _Rows:
    """Every page starts here, so that a tenant's operator sees no other tenant's rows."""
    return rows.filter(seen_from_here(rows.db))


def whole_table(rows: _Rows) -> _Rows:
    """A queryset like this one without its filters, not even those of a proxy's manager."""
    return type(rows)(rows.model, using=rows.db)


def records_with_digest(alias: str, digest: UUID) -> RecordQuerySet[Record]:
    """The record that has this key now, if any, whichever attempt it belongs to."""
    return visible(Record.objects.using(alias)).filter(digest=digest).with_phase()


def with_read_time(rows: QuerySet[RowT]) -> QuerySet[RowT]:
    """Each row with `now`, so that its age comes from the same clock as its phase."""
    return rows.annotate(now=UtcNow())


def read_time(row: Row) -> datetime:
    """When a row from `with_read_time()` was read, by the database's clock."""
    return vars(row)["now"]


def alias_of(row: Row) -> str:
    return str(row._state.db)


def has_several_databases() -> bool:
    """Pages and links name a database only if there is a choice."""
    return len(_settings.databases()) > 1
