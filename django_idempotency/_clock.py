"""Times in UTC, from the database's clock."""

from datetime import UTC, datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import models
from django.db.models.functions import Now
from django.utils import timezone


class UtcDateTimeField(models.DateTimeField):
    """Holds UTC. Django takes a column without a zone to be in the project's or the database's."""

    def from_db_value(self, value: datetime | None, expression: Any, connection: Any) -> Any:
        if value is None or connection.features.supports_timezones:
            return value
        moment = value.replace(tzinfo=UTC)
        if settings.USE_TZ:
            return moment
        return timezone.make_naive(moment, timezone.get_default_timezone())

    def get_db_prep_value(self, value: Any, connection: Any, prepared: bool = False) -> Any:
        value = value if prepared else self.get_prep_value(value)
        if isinstance(value, datetime) and not connection.features.supports_timezones:
            if timezone.is_naive(value):
                value = timezone.make_aware(value, timezone.get_default_timezone())
            value = timezone.make_naive(value, UTC)
        return super().get_db_prep_value(value, connection, prepared=True)

    def deconstruct(self) -> Any:
        # The column is an ordinary one, so migrations need not know.
        name, _path, args, kwargs = super().deconstruct()
        return name, "django.db.models.DateTimeField", args, kwargs


class UtcNow(Now):
    """The database's clock. App servers' clocks disagree, so none of them decides anything."""

    output_field = UtcDateTimeField()

    def as_mysql(self, compiler: Any, connection: Any, **context: Any) -> Any:
        return self.as_sql(compiler, connection, template="UTC_TIMESTAMP(6)", **context)


def elapsed(since: datetime, until: datetime) -> timedelta:
    """Without USE_TZ these are local times, whose difference may be an hour out."""
    return until.astimezone(UTC) - since.astimezone(UTC)
