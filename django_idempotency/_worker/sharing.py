"""How the processes are shared among the lanes: which calls to take, and which to start next."""

import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from .._calls.lanes import Lane
from .._calls.taking import Call

# Calls that end this quickly are taken ahead, in batches that grow to this size.
_QUICK_SECONDS = 0.1
_MOST_AHEAD = 64
# A call that has not started by then is given back, since another worker may have room.
_SECONDS_TO_START = 1


class _Waiting(NamedTuple):
    call: Call
    taken_at: float


class Shares:
    def __init__(self, processes: int) -> None:
        self._processes = processes
        # These two are in the order of their turns.
        self._due: dict[Lane, None] = {}
        self._waiting: dict[Lane, deque[_Waiting]] = {}
        self._running: Counter[Lane] = Counter()
        self._ahead: Counter[Lane] = Counter()

    # What to take

    def set_due(self, alias: str, lanes: Collection[Lane]) -> None:
        found = dict.fromkeys(lanes)
        known = {lane: None for lane in self._due if lane.alias != alias or lane in found}
        self._due = known | found

    def expect_due(self, lane: Lane) -> None:
        """The next call of a line need not wait for a poll."""
        self._due.setdefault(lane)

    def to_take(self, alias: str) -> dict[Lane, int]:
        running = self._running.total()
        lanes = [lane for lane in self._due if lane.alias == alias]
        if running >= 2 * self._processes:
            lanes = [lane for lane in lanes if running < self._limit_in_a_jam(lane)]
        if not lanes:
            return {}
        wanted: Counter[Lane] = Counter()
        # Of many lanes with slow calls, only a few can have a process soon.
        room = self._processes - sum(not self._batch_size(lane) for lane in self._waiting)
        names_in_hand = {lane.name for lane in (*self._running, *self._waiting)}
        for lane in lanes:
            if self._batch_size(lane):
                wanted[lane] = self._to_fill_batch(lane)
            elif self._needs_a_call(lane) and (room > 0 or lane.name not in names_in_hand):
                wanted[lane] = 1
                names_in_hand.add(lane.name)
                room -= 1
        waiting = sum(map(len, self._waiting.values()))
        for _free in range(self._processes - running - waiting - wanted.total()):
            wanted[min(lanes, key=lambda lane: self._in_hand(lane) + wanted[lane])] += 1
        return +wanted

    def _batch_size(self, lane: Lane) -> int:
        return min(self._ahead[lane], _MOST_AHEAD // max(len(self._due), 1))

    def _to_fill_batch(self, lane: Lane) -> int:
        waiting = len(self._waiting.get(lane, ()))
        is_running_low = waiting <= self._batch_size(lane) // 2
        return self._batch_size(lane) - waiting if is_running_low else 0

    def _needs_a_call(self, lane: Lane) -> bool:
        """For the next process that is free."""
        # Beside quick calls that is soon, so a slow function can have its share.
        share = self._processes // len(self._due) if self._ahead else 1
        return lane not in self._waiting and self._running[lane] < max(share, 1)

    def _is_running(self, name: str) -> bool:
        return any(lane.name == name for lane in self._running)

    def _limit_in_a_jam(self, lane: Lane) -> int:
        """If every process is stuck, a lane that has none gets one more.

        Each tenant and shard has its own lanes, so the last are kept for other functions.
        """
        if self._running[lane]:
            return self._processes
        return self._processes * (2 if self._is_running(lane.name) else 3)

    def _in_hand(self, lane: Lane) -> int:
        return self._running[lane] + len(self._waiting.get(lane, ()))

    def taken(self, asked: dict[Lane, int], calls: list[Call]) -> None:
        now = time.monotonic()
        for call in calls:
            self._waiting.setdefault(call.lane, deque()).append(_Waiting(call, now))
        got = Counter(call.lane for call in calls)
        for lane, most in asked.items():
            self._due.pop(lane, None)
            if got[lane] == most:
                self._due[lane] = None

    # What to start

    def next_call(self, *, is_jammed: bool, may_start: Callable[[Lane], bool]) -> Call | None:
        """That of the lane with the fewest running. It stays here until it has `started`."""
        lanes = [lane for lane in self._waiting if may_start(lane)]
        if not lanes:
            return None
        lane = min(lanes, key=lambda lane: (self._running[lane], self._is_running(lane.name)))
        limit = self._limit_in_a_jam(lane) if is_jammed else self._processes
        return self._waiting[lane][0].call if self._running.total() < limit else None

    def started(self, lane: Lane) -> None:
        self._running[lane] += 1
        rest = self._waiting.pop(lane)
        rest.popleft()
        if rest:
            self._waiting[lane] = rest

    def ended(self, lane: Lane, seconds: float) -> None:
        self._running -= Counter([lane])  # Unlike `-= 1`, this drops a lane that has none left.
        if seconds < _QUICK_SECONDS:
            self._ahead[lane] = min(self._ahead[lane] + 1, _MOST_AHEAD)
        else:
            del self._ahead[lane]

    def processes_wanted(self) -> int:
        """With one to spare, since starting a process may take seconds."""
        waiting = sum(map(len, self._waiting.values()))
        running = self._running.total()
        return min(max(running, min(running + waiting, self._processes)) + 1, 3 * self._processes)

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def withdraw(self, *, all_waiting: bool) -> list[Call]:
        """The calls to give back."""
        too_long_ago = time.monotonic() - _SECONDS_TO_START
        calls = []
        for lane, waiting in list(self._waiting.items()):
            if all_waiting or waiting[0].taken_at < too_long_ago:
                calls += [each.call for each in self._waiting.pop(lane)]
                del self._ahead[lane]
        for lane in list(self._ahead):
            if lane not in self._due and not self._in_hand(lane):
                del self._ahead[lane]
        return calls
