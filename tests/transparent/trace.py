"""What the project's own code did during one request."""

from dataclasses import dataclass
from enum import StrEnum, auto

from asgiref.local import Local
from django.db import connection, transaction

from tests.app.models import Entry

# An async view changes threads, and this follows it as a `threading.local` would not.
current = Local()
events = []


class Place(StrEnum):
    CLASS_HOOK = auto()
    MIDDLEWARE = auto()
    TEMPLATE_HOOK = auto()
    OUTSIDE = auto()
    AS_VIEW = auto()
    DISPATCH = auto()
    INITIAL = auto()
    PARSER = auto()
    GET_OBJECT = auto()
    ABOVE = auto()
    HANDLER = auto()
    EXCEPTION_HANDLER = auto()
    FINALIZE = auto()
    RENDERER = auto()
    ERROR_PAGE = auto()


@dataclass(frozen=True)
class Event:
    place: Place
    name: str
    what: str

    def __str__(self):
        return f"{self.name}: {self.what}"


WROTE = "wrote"
CHANGED_DATA = "changed the data"
READ = "read"
CALLED_BACK = "was called back after rendering"


@dataclass(frozen=True)
class Hook:
    """One piece of the project's code. Its rows bear its name."""

    place: Place
    name: str

    def note(self, what="ran"):
        events.append(Event(self.place, self.name, what))

    def write(self):
        self.note(WROTE)
        # Django refuses any query after DRF has marked the transaction for rollback.
        if connection.in_atomic_block and transaction.get_rollback():
            return
        Entry.objects.create(owner=self.name)
