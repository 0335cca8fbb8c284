"""Clients that retry until they succeed, and sometimes send duplicates at once."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from uuid import UUID

from .ledger import ACCOUNTS, payout, retried, transfer

CLIENTS = 16


class Load:
    def __init__(self, servers, operations, *, payouts=0.2, seed=0, seconds=600):
        self.servers, self.operations, self.payouts, self.seed = servers, operations, payouts, seed
        self.deadline = time.monotonic() + seconds
        self.answers, self.finished_keys, self.attempts = [], [], Counter()
        self.progress = threading.Condition()

    def __enter__(self):
        self.clients, self.duplicates = ThreadPoolExecutor(CLIENTS), ThreadPoolExecutor(CLIENTS * 2)
        self.futures = [self.clients.submit(self.operate, n) for n in range(self.operations)]
        return self

    def __exit__(self, error_type, *details):
        if error_type:
            self.deadline = 0
        with self.duplicates, self.clients:
            for future in self.futures:
                future.result()

    def reach(self, share, seconds=600):
        """Wait until that share of the operations has finished. Says whether it has."""
        with self.progress:
            wanted = share * self.operations
            return self.progress.wait_for(lambda: len(self.finished_keys) >= wanted, seconds)

    def operate(self, number):
        dice = random.Random(f"{self.seed}:{number}")
        key = str(UUID(int=dice.getrandbits(128)))
        kind = payout if dice.random() < self.payouts else transfer
        accounts, amount = dice.sample(range(1, ACCOUNTS + 1), 2), dice.randint(1, 100)

        def attempt():
            answer = kind(dice.choice(self.servers), key, *accounts, amount)
            with self.progress:
                self.attempts[str(answer)] += 1
            return answer

        answers = []
        try:
            insist = partial(retried, attempt, seconds=min(90, self.deadline - time.monotonic()))
            copies = [self.duplicates.submit(insist) for _ in range(dice.choice([0, 0, 0, 1, 2]))]
            answers = [insist(), *(copy.result() for copy in copies)]
        finally:
            with self.progress:
                self.answers += [(key, answer) for answer in answers]
                self.finished_keys.append(key)
                self.progress.notify_all()
