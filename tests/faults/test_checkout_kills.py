"""SIGKILL of a resumable view before every statement, and on both sides of every commit."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support.servers import wait_until

from .client import call_a_person, checkout, settled
from .test_kills import kill_at_every_moment

pytestmark = pytest.mark.slow

RIVALS = 4
FINISHED, MAIL_UNSENT = (["paid"], 1, 1), (["paid"], 1, 0)
BLOCKED = "503 idempotency_indeterminate"


def effects(ledger, key):
    """The orders' statuses, and the numbers of charges and of mails."""
    orders = ledger.postgres.query("SELECT status FROM ledger_order WHERE reference = %s", [key])
    charges = ledger.provider("SELECT 1 FROM charge WHERE card = ?", f"direct-{key}")
    mails = ledger.provider("SELECT 1 FROM mail WHERE recipient = ?", f"{key}@example.com")
    return [status for (status,) in orders], len(charges), len(mails)


def around_the_mail(left):
    """The kills inside the mail's step: the last that left no mail, and the first that left one."""
    keys, sent = list(left), list(left.values()).index(FINISHED)
    return keys[sent - 1 : sent + 1]


@pytest.mark.parametrize("atomic", [False, True])
def test_racing_retries_finish_a_killed_checkout(ledger, atomic):
    ledger.databases["default"]["ATOMIC_REQUESTS"] = atomic
    send = partial(checkout, server := ledger.serve(f"--workers={RIVALS}"))
    left = {key: effects(ledger, key) for key in kill_at_every_moment(send)}
    for halfway in (([], 0, 0), (["pending"], 0, 0), (["pending"], 1, 0), MAIL_UNSENT):
        assert halfway in left.values()
    unsent, sent = around_the_mail(left)

    with ThreadPoolExecutor(RIVALS) as pool:
        for key in left:
            answers = list(pool.map(settled, [partial(send, key)] * RIVALS))
            assert effects(ledger, key) == (MAIL_UNSENT if key == unsent else FINISHED)
            if key in (unsent, sent):
                assert set(map(str, answers)) == {BLOCKED}
            else:
                assert all(each.status == 201 and each.data == answers[0].data for each in answers)
                assert sum(not each.replayed for each in answers) <= 1

    assert call_a_person(server) == ["checkout/mail"] * 2
    for key in (unsent, sent):
        assert (str(settled(partial(send, key))), effects(ledger, key)) == ("201", FINISHED)
    print(f"{len(left)} kills")


def test_the_reconciler_finishes_a_killed_checkout_whose_client_is_gone(ledger):
    send = partial(checkout, ledger.serve())
    left = {key: effects(ledger, key) for key in kill_at_every_moment(send)}
    placed = [key for key in left if left[key][0] and key not in around_the_mail(left)]
    completed = "SELECT key FROM django_idempotency_record WHERE response_status = 201"
    with ledger.housekeeping():
        wait_until(
            lambda: {(key,) for key in placed} <= {*ledger.postgres.query(completed)}, "cron"
        )
    for key in placed:
        assert (str(send(key)), effects(ledger, key)) == ("201 replayed", FINISHED)
    for key in left.keys() - placed:
        assert effects(ledger, key) == left[key]
