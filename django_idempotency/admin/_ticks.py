"""What a link, a check box or a form says that the operator saw, and when."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.conf import settings
from django.utils import timezone

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MOST_DIGITS = 17


class Tick(NamedTuple):
    # The row's id, and then after a dot whatever changes with the row.
    version: str
    seen_at: datetime | None

    @classmethod
    def read(cls, text: str) -> "Tick":
        version, _tilde, stamp = text.partition("~")
        return cls(version, time_of(stamp))

    @property
    def id(self) -> str:
        return self.version.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.version}~{stamp_of(self.seen_at)}" if self.seen_at else self.version


def stamp_of(time: datetime) -> str:
    return str((time.astimezone(UTC) - _EPOCH) // _MICROSECOND)


def time_of(stamp: str) -> datetime | None:
    if not (stamp.isascii() and stamp.isdigit() and len(stamp) <= _MOST_DIGITS):
        return None
    time = _EPOCH + int(stamp) * _MICROSECOND
    return time if settings.USE_TZ else timezone.make_naive(time, timezone.get_default_timezone())
