"""Two app servers, two queue workers and cron, each of which can be replaced or killed."""

import base64
import re
import secrets
from collections import Counter
from contextlib import suppress

import psutil

from tests.faults.ledger import Ledger
from tests.support.servers import wait_until

_ANY_CALL = "SELECT 1 FROM django_idempotency_queuedcall LIMIT 1"
_OUTCOMES = "SELECT status, count(*) FROM ledger_order WHERE quantity > 0 GROUP BY 1"
_CALLS = """
SELECT count(*) FROM django_idempotency_record WHERE kind = 'function' AND parent_id IS NOT NULL
"""
_SETTLED = """
SELECT operator, view_name, action, note, count(*) FROM django_idempotency_reconciliation
GROUP BY 1, 2, 3, 4
"""
_NEEDED_A_PERSON = """
SELECT count(DISTINCT (actor, key)) FROM django_idempotency_reconciliation WHERE operator = 'person'
"""


class Deployment(Ledger):
    settings = "tests.soak.settings"
    # Short, so that nobody waits long for a killed worker, and a slow one is taken over alive.
    abandon_after = 1

    def start(self):
        self.postgres.query("CREATE TABLE forgotten (key text)")
        self._start_cron()
        self._start_workers()
        self.servers = [self._start_server(), self._start_server()]

    def stop(self):
        with suppress(TimeoutError):  # The audit then says what is left.
            wait_until(lambda: not self.postgres.query(_ANY_CALL), "the queue", 120)
        self.cron.communicate()
        self.supervisor.communicate()
        for server in self.servers:
            server.stop()

    def give_a_server_and_cron_a_key(self):
        """Until cron has it, a killed payout stays blocked, and its client may give up."""
        self.encryption_key = base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
        self._replace_server(0)
        self.cron.communicate()
        self._start_cron()

    def give_the_rest_the_key(self):
        self.supervisor.communicate()
        self._start_workers()
        self._replace_server(1)

    def reencrypt(self):
        self.manage("idempotency_reencrypt")

    def crash_database(self):
        self.postgres.stop()
        self.postgres.start()

    def workers(self):
        masters = [self.supervisor.pid, *(server.process.pid for server in self.servers)]
        return [
            child.pid for pid in masters for child in psutil.Process(pid).children(recursive=True)
        ]

    def expire(self, keys):
        self.postgres.query("INSERT INTO forgotten SELECT unnest(%s::text[])", [keys])

    def upkeep(self):
        """What the workers, the purge, the reconciler and a person had to do."""
        purges = re.findall(r"Deleted (\d+)", (self.folder / "housekeeper").read_text())
        counts = Counter({"records purged": sum(map(int, purges))})
        counts["operations that needed a person"] = self.postgres.query(_NEEDED_A_PERSON)[0][0]
        counts["queued calls completed"] = self.postgres.query(_CALLS)[0][0]
        counts.update({f"orders {status}": n for status, n in self.postgres.query(_OUTCOMES)})
        for operator, view, action, note, count in self.postgres.query(_SETTLED):
            if operator == "person":
                counts[f"person: {view}, {note}"] += count
            else:
                who = "slow worker" if action == "late_result" else "reconciler"
                counts[f"{who}: {view} {action}"] += count
        return counts

    def _replace_server(self, place):
        old, self.servers[place] = self.servers[place], self._start_server()
        old.stop()

    def _start_server(self):
        return self.serve("--workers=3")

    def _start_cron(self):
        self.cron = self.enter_context(self.housekeeping("--soak"))

    def _start_workers(self):
        self.supervisor = self.enter_context(self.queue_workers())
