"""How long the code outside an operation's steps may be run again.

A provider forgets its keys, so code that may have reached one is *in doubt*, and may run again only
for `resume_within`. A resumable step has its own deadline, from its first run until it finishes.
The operation's deadline is for the code outside the steps:

    claim --> in doubt --a step begins--> not in doubt
                  '--------downstream_key()-----'--> in doubt for good
"""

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
        self._is_for_good = is_for_good

    def at_step(self) -> Progress:
        """What the operation's record is to learn when a step begins."""
        if self._is_for_good:
            return {"keeps_deadline": True}
        self.has_deadline = False
        return {"is_out_of_doubt": True}

    def keep(self) -> bool:
        """Before a downstream key is used. False if the operation has been taken over."""
        store = self._store
        resume_within = store.operation.rules.resume_within
        if not self.has_deadline and resume_within:
            if in_transaction(store.alias):
                raise ImproperlyConfigured(
                    "Outside a step, downstream_key() must commit that a provider may be called, "
                    "but a transaction is open. Call it before the atomic(), or in a step."
                )
            deadline = Least("resume_until", UtcNow() + resume_within)
            record = store.running()
            if not with_retries(
                store.alias, lambda: record.update(keeps_deadline=True, resume_until=deadline)
            ):
                return False
            self.has_deadline = True
        self._is_for_good = True
        return True
