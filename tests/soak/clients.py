"""Clients that retry until they succeed, send duplicates at once, and come back much later."""

import asyncio
import random
import time
from collections import Counter

from tests.faults.client import sharing_a_key

from . import wire

# Far more keys than requests, so that those that wait for a lease to end hold nobody up.
_KEYS_AT_ONCE, _REQUESTS_AT_ONCE = 32, 12
_FIRST_PAUSE, _LONGEST_PAUSE, _PATIENCE = 0.02, 1, 120
_SHARE_KEPT, _SHARE_LATE = 0.5, 0.1


class Clients:
    def __init__(self, deployment, seed, tasks):
        self._deployment, self._seed, self._tasks = deployment, seed, tasks
        self._dice = random.Random(seed)
        self._room = asyncio.Semaphore(_KEYS_AT_ONCE)
        self._connections = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        self._keys_begun = 0
        self._kept = []
        # Each operation's final answers, one for each copy that was sent.
        self.answers = {}
        self.finished = 0
        # The keys that no client will send again.
        self.forgotten = []
        self.counts = Counter()

    async def begin_until(self, total, routes):
        """Returns when that many operations have begun, with the last of them still under way."""
        while len(self.answers) < total:
            await self._room.acquire()
            operations = sharing_a_key(self._seed, self._keys_begun, routes)
            operations = operations[: total - len(self.answers)]
            self._keys_begun += 1
            self.answers |= {operation: [] for operation in operations}
            self._tasks.create_task(self._use_key(operations))

    async def _use_key(self, operations):
        copies = [each for each in operations for _ in range(each.copies)]
        await asyncio.gather(*map(self._insist, copies))
        self.finished += len(operations)
        if self._dice.random() < _SHARE_KEPT:
            self._kept += operations
        else:
            self.forgotten.append(operations[0].key)
        for _ in operations:
            if self._kept and self._dice.random() < _SHARE_LATE:
                await self._retry_late(self._dice.choice(self._kept))
        self._room.release()

    async def _retry_late(self, operation):
        first, late = self.answers[operation][0], await self._insist(operation)
        self.counts[f"late retries, {first.served_by} then {late.served_by}"] += 1

    async def _insist(self, operation):
        request = operation.request(self._deployment.sessions[operation.caller])
        pause, deadline = _FIRST_PAUSE, time.monotonic() + _PATIENCE
        while (answer := await self._send(request)).status in (0, 500, 503):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(pause * self._dice.uniform(0.5, 1))
            pause = min(pause * 3, _LONGEST_PAUSE)
        self.answers[operation].append(answer)
        return answer

    async def _send(self, request):
        async with self._connections:
            answer = await wire.send(self._dice.choice(self._deployment.servers).port, request)
        self.counts[f"answered {answer}"] += 1
        if answer.served_by:
            self.counts[f"requests served by {answer.served_by}"] += 1
        return answer
