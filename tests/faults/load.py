"""Clients that retry until they succeed, send duplicates at once, and come back much later."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from uuid import UUID

from .client import ACCOUNTS, CALLERS, Operation, accounts_of, is_setback, retried, send

# Each route's weight.
TRANSFERS_AND_PAYOUTS = {"transfers": 80, "payouts": 20}
ALL_ROUTES = {"transfers": 10, "payouts": 10, "checkout": 5, "orders": 4, "payout-batches": 1}
ALL_ROUTES |= dict.fromkeys(["task", "view", "form", "ninja", "async"], 14)
_CARDS = ["visa", "visa", "3ds", "3ds", "expired"]

# Far more operations than requests, so that those that wait for a lease to end hold nobody up.
_KEYS_AT_ONCE, _REQUESTS_AT_ONCE = 16, 12
_COPIES = [1, 1, 1, 2, 3]
_SHARE_KEPT, _SHARE_LATE = 0.5, 0.1


class Load:
    """The end of its `with` block sends what is left, and waits for the answers."""

    def __init__(self, servers, operations, routes=TRANSFERS_AND_PAYOUTS, *, seed=0, seconds=120):
        self.servers, self.operations, self._routes, self._seed = servers, operations, routes, seed
        self._deadline = time.monotonic() + seconds
        self._room = threading.Semaphore(_KEYS_AT_ONCE)
        self._connections = threading.Semaphore(_REQUESTS_AT_ONCE)
        self._keys = ThreadPoolExecutor(_KEYS_AT_ONCE)
        self._senders = ThreadPoolExecutor(_KEYS_AT_ONCE * CALLERS * max(_COPIES))
        self._counting = threading.Lock()
        self._begun, self._kept = [], []
        # Each operation's final answers, one for each copy that was sent.
        self.answers = {}
        # The keys that no client will send again.
        self.forgotten = []
        self.attempts, self.events = Counter(), Counter()

    def __enter__(self):
        return self

    def __exit__(self, error_type, *details):
        with self._senders, self._keys:
            try:
                if not error_type:
                    self.begin_until(1)
                    for future in self._begun:
                        future.result()
            finally:
                self._deadline = 0

    def begin_until(self, share):
        """Returns when that share of the operations has begun, with the last still under way."""
        while len(self.answers) < share * self.operations and not self._is_late():
            self._room.acquire()
            dice = random.Random(f"{self._seed}:{len(self._begun)}")
            operations = self._sharing_a_key(dice)[: self.operations - len(self.answers)]
            self.answers |= {operation: [] for operation in operations}
            self._begun.append(self._keys.submit(self._use_key, operations, dice))
            self._begun[-1].add_done_callback(lambda _: self._room.release())

    def finishes_within(self, seconds):
        self.begin_until(1)
        return not wait(self._begun, seconds).not_done

    def _sharing_a_key(self, dice):
        """One operation for each caller, with the same key and, where possible, the same body."""
        [route] = dice.choices(list(self._routes), list(self._routes.values()))
        key = str(UUID(int=dice.getrandbits(128), version=4))
        target, amount = dice.randint(1, ACCOUNTS), dice.randint(1, 20)
        card = dice.choice(_CARDS) if route == "orders" else "direct"
        return [
            Operation(route, key, caller, dice.choice(accounts_of(caller)), target, amount, card)
            for caller in range(1, CALLERS + 1)
        ]

    def _use_key(self, operations, dice):
        copies = [each for each in operations for _ in range(dice.choice(_COPIES))]
        list(self._senders.map(self._insist, copies))
        if dice.random() < _SHARE_KEPT:
            self._kept.extend(operations)
        else:
            self.forgotten.append(operations[0].key)
        for _ in operations:
            if self._kept and dice.random() < _SHARE_LATE:
                operation = dice.choice(self._kept)
                first, late = self.answers[operation][0], self._insist(operation)
                with self._counting:
                    self.events[f"late retries, {first.served_by} then {late.served_by}"] += 1

    def _insist(self, operation):
        attempt = partial(self._attempt, operation)
        answer = retried(attempt, while_=lambda answer: is_setback(answer) and not self._is_late())
        self.answers[operation].append(answer)
        return answer

    def _attempt(self, operation):
        with self._connections:
            answer = send(random.choice(self.servers), operation)
        with self._counting:
            self.attempts[str(answer)] += 1
            if answer.served_by:
                self.events[f"requests served by {answer.served_by}"] += 1
        return answer

    def _is_late(self):
        return time.monotonic() > self._deadline
