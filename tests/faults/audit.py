"""Compares what each client asked for and was told with the ledger and the providers, by SQL."""

from collections import Counter

from .client import ACCOUNTS
from .ledger import OPENING_BALANCE

_ROWS = """
SELECT 'transfers', t.id, owner_id, reference, amount
    FROM ledger_transfer t JOIN ledger_account a ON a.id = source_id
UNION ALL SELECT 'payouts', p.id, owner_id, reference, amount
    FROM ledger_payout p JOIN ledger_account a ON a.id = account_id
UNION ALL SELECT 'checkout', id, owner_id, reference, amount FROM ledger_order
"""
_MUST_BE_ZERO = {
    "cents created or destroyed": f"""
        SELECT abs(sum(balance) + (SELECT coalesce(sum(amount), 0) FROM ledger_payout)
            - {ACCOUNTS * OPENING_BALANCE}) FROM ledger_account
    """,
    "balances that their movements do not explain": f"""
        SELECT count(*) FROM ledger_account a WHERE balance <> {OPENING_BALANCE}
            + (SELECT coalesce(sum(amount), 0) FROM ledger_transfer WHERE target_id = a.id)
            - (SELECT coalesce(sum(amount), 0) FROM ledger_transfer WHERE source_id = a.id)
            - (SELECT coalesce(sum(amount), 0) FROM ledger_payout WHERE account_id = a.id)
    """,
    "receipts without their effect": """
        SELECT count(*) FROM django_idempotency_record r
        WHERE mode = 'receipt' AND view_name NOT LIKE 'checkout/%'
            AND NOT EXISTS (SELECT FROM ledger_transfer WHERE command_id = r.command_id)
    """,
    "records left unfinished": """
        SELECT count(*) FROM django_idempotency_record WHERE completed_at IS NULL
    """,
}
# Nearly every result quotes its key, with which a step's key begins and a task's ends.
_READABLE = """
SELECT count(*) FROM (
    SELECT key, response_body FROM django_idempotency_record
    UNION ALL SELECT key, response_body FROM django_idempotency_reconciliation
) stored
WHERE position(convert_to(substring(key FROM '[0-9a-f-]{36}'), 'UTF8') IN response_body) > 0
"""


def violations(ledger, answers):
    """How often each rule is broken, given each operation's final answers."""
    query = ledger.postgres.query
    rows = {(table, pk): tuple(row) for table, pk, *row in query(_ROWS)}
    effects = Counter((caller, key) for caller, key, _ in rows.values())
    lost = misdirected = 0
    for operation, told in answers.items():
        table = operation.route if operation.route in ("payouts", "checkout") else "transfers"
        for pk in {answer.row for answer in told} - {None}:
            caller, *what = rows.get((table, pk), (operation.caller,))
            misdirected += caller != operation.caller
            lost += what != [operation.key, operation.amount]
    broken = {
        "operations with more than one effect": sum(count > 1 for count in effects.values()),
        "acknowledged successes that do not exist": lost,
        "results shown to the wrong caller": misdirected,
        "operations that did not succeed": sum(
            not told or not all(answer.status in (201, 302) and answer.row for answer in told)
            for told in answers.values()
        ),
        **{rule: query(sql)[0][0] for rule, sql in _MUST_BE_ZERO.items()},
        **_disagreements_with_providers(ledger),
    }
    if ledger.encryption_key:
        broken["results left unencrypted"] = query(_READABLE)[0][0]
    return broken


def assert_sound(ledger, answers):
    assert answers
    broken = {rule: count for rule, count in violations(ledger, answers).items() if count}
    assert not broken, broken


def _disagreements_with_providers(ledger):
    orders = ledger.postgres.query("SELECT id, card, amount, charge, email FROM ledger_order")
    return {
        "payouts missing or extra": _mismatches(
            ledger.postgres.query("SELECT destination, amount FROM ledger_payout"),
            ledger.provider("SELECT destination, amount FROM payment"),
        ),
        "charges missing or extra": _mismatches(
            [order[1:4] for order in orders],
            ledger.provider("SELECT card, amount, 'ch_' || rowid FROM charge"),
        ),
        "mails missing or extra": _mismatches(
            [(email, f"Order {pk} is paid") for pk, *_, email in orders],
            ledger.provider("SELECT recipient, subject FROM mail"),
        ),
    }


def _mismatches(expected, found):
    expected, found = Counter(expected), Counter(found)
    return ((expected - found) + (found - expected)).total()
