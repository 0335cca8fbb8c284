"""How long the code outside an operation's steps may be run again.

A provider forgets its keys, so code that may have reached one is *in doubt*, and may run again only
for `resume_within`. A resumable step has its own deadline, from its first run until it finishes.
The operation's deadline is for the code outside the steps:

    claim --> in doubt --a step begins--> not in doubt
                  '--------downstream_key()-----'--> in doubt for good
"""

from datetime import timedelta
from functools import partial

from django.core.exceptions import ImproperlyConfigured
from django.db.models.functions import Least

from .._clock import UtcNow
from .store import Progress, Store
from .transactions import in_transaction, with_retries


class Doubt:
    def __init__(
        self, store: Store, *, has_deadline: bool = True, is_for_good: bool = False
    ) -> None:
        self._store = store
        self.has_deadline = has_deadline
        self.is_for_good = is_for_good

    def at_step(self) -> Progress:
        """What the operation's record is to learn when a step begins."""
        if self.is_for_good:
            return {"keeps_deadline": True}
        self.has_deadline = False
        return {"is_out_of_doubt": True}

    def keep(self) -> bool:
        """Before a downstream key is used. False if the operation has been taken over."""
        resume_within = self._store.operation.rules.resume_within
        if self.is_for_good or resume_within is None:
            return True
        if not in_transaction(self._store.alias):
            return self._commit(resume_within)
        if not self.has_deadline:
            raise ImproperlyConfigured(
                "Outside a step, downstream_key() must commit that a provider may be called, but a "
                "transaction is open. Call it before the atomic(), or in a step."
            )
        self.keep_present_deadline()
        return True

    def keep_present_deadline(self) -> None:
        """The record learns that with its next step, or when the attempt ends."""
        self.is_for_good = self.has_deadline or self.is_for_good

    def _commit(self, resume_within: timedelta) -> bool:
        deadline = Least("resume_until", UtcNow() + resume_within)
        write = partial(self._store.running().update, keeps_deadline=True, resume_until=deadline)
        self.is_for_good = bool(with_retries(self._store.alias, write))
        self.has_deadline = self.has_deadline or self.is_for_good
        return self.is_for_good
