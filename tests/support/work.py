"""Work for the core with no request around it."""

from django_idempotency import _ids
from django_idempotency._core import engine
from django_idempotency._core.attempt import Attempt
from django_idempotency._core.operation import Operation, Rules, TurnedAway
from django_idempotency._core.work import Ending, Work
from django_idempotency._db.rows import Result
from tests.app.models import Entry


class FakeWork(Work):
    """Writes a row, then raises or returns what it was given."""

    def __init__(self, ending=Ending.SUCCESS):
        self.ending = ending

    def run(self):
        self.entry = Entry.objects.create()
        if isinstance(self.ending, BaseException):
            raise self.ending
        return self.ending() if callable(self.ending) else self.ending

    def result(self):
        return Result(200, "", b"%d" % self.entry.pk)


def attempt(mode, work=None, *, fingerprint="same", **rules):
    """Gives "ran", the stored result, or a refusal's code."""
    operation = Operation(_ids.digest("core", "k"), fingerprint, "k", "nobody", "fake", "RUN")
    rules = Rules(mode=mode, database="default", **rules)
    try:
        row = engine.run(operation, rules, work or FakeWork(), Attempt("attempt"))
    except TurnedAway as refusal:
        return refusal.code.removeprefix("idempotency_")
    return bytes(row.response_body) if row else "ran"
