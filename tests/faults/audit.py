"""Compares what each client asked for and was told with the ledger and the providers, by SQL."""

from collections import Counter

from .client import ACCOUNTS
from .ledger import OPENING_BALANCE, OPENING_STOCK

_ROWS = """
SELECT 'transfers', t.id, owner_id, reference, amount
    FROM ledger_transfer t JOIN ledger_account a ON a.id = source_id
UNION ALL SELECT 'payouts', p.id, owner_id, reference, amount
    FROM ledger_payout p JOIN ledger_account a ON a.id = account_id
UNION ALL SELECT 'orders', id, owner_id, reference, amount FROM ledger_order
UNION ALL SELECT 'payout-batches', b.id, owner_id, split_part(destination, ':', 2), amount
    FROM ledger_payoutbatch b JOIN ledger_account a ON a.id = account_id
    JOIN ledger_batchpayout ON batch_id = b.id AND destination <> 'closed'
"""
_TABLES = {"checkout": "orders"} | {name: name for name in ("orders", "payouts", "payout-batches")}
_PAID_OUT = """(
    SELECT account_id, amount FROM ledger_payout
    UNION ALL SELECT account_id, amount FROM ledger_payoutbatch b
        JOIN ledger_batchpayout ON batch_id = b.id AND status <> 'refused'
) paid_out"""
_MUST_BE_ZERO = {
    "cents created or destroyed": f"""
        SELECT abs(sum(balance) + (SELECT coalesce(sum(amount), 0) FROM {_PAID_OUT})
            - {ACCOUNTS * OPENING_BALANCE}) FROM ledger_account
    """,
    "balances that their movements do not explain": f"""
        SELECT count(*) FROM ledger_account a WHERE balance <> {OPENING_BALANCE}
            + (SELECT coalesce(sum(amount), 0) FROM ledger_transfer WHERE target_id = a.id)
            - (SELECT coalesce(sum(amount), 0) FROM ledger_transfer WHERE source_id = a.id)
            - (SELECT coalesce(sum(amount), 0) FROM {_PAID_OUT} WHERE account_id = a.id)
    """,
    "receipts without their effect": """
        SELECT count(*) FROM django_idempotency_record r
        WHERE mode = 'receipt' AND operation_id IS NULL
            AND view_name NOT IN ('payoutbatch-list', 'charge-webhook')
            AND NOT EXISTS (SELECT FROM ledger_order WHERE command_id = r.command_id)
            AND NOT EXISTS (SELECT FROM ledger_transfer WHERE command_id = r.command_id)
    """,
    "products whose orders do not explain their stock": f"""
        SELECT count(*) FROM ledger_product p WHERE stock <> {OPENING_STOCK} - (
            SELECT coalesce(sum(quantity), 0) FROM ledger_order
            WHERE product_id = p.id AND status IN ('pending', 'paid')
        )
    """,
    "orders and payouts left pending": """
        SELECT (SELECT count(*) FROM ledger_order WHERE status = 'pending')
            + (SELECT count(*) FROM ledger_batchpayout WHERE status = 'pending')
    """,
    "calls left in the queue": "SELECT count(*) FROM django_idempotency_queuedcall",
    "records left unfinished": """
        SELECT count(*) FROM django_idempotency_record WHERE completed_at IS NULL
    """,
}
# What the ledger implies, and what the provider did. A call that rolled back and ran is an extra.
_AT_THE_PROVIDERS = {
    "payouts": (
        "SELECT destination, amount FROM ledger_payout",
        "SELECT destination, amount FROM payment",
    ),
    "charges": (
        "SELECT id, card, amount, charge, replace(status, 'refunded', 'paid') FROM ledger_order",
        "SELECT order_id, card, amount, 'ch_' || rowid, status FROM charge",
    ),
    "payouts to sellers and of batches": (
        """
        SELECT seller, amount FROM ledger_order JOIN ledger_product p ON p.id = product_id
            WHERE status = 'paid' AND quantity > 0
        UNION ALL SELECT destination, amount FROM ledger_batchpayout WHERE destination <> 'closed'
        """,
        "SELECT destination, amount FROM transfer",
    ),
    "refunds": (
        """
        SELECT charge FROM ledger_order JOIN ledger_product p ON p.id = product_id
        WHERE status = 'refunded' OR status = 'paid' AND seller = 'closed'
        """,
        "SELECT charge FROM refund",
    ),
    "mails": (
        "SELECT email, 'Order ' || id || ' is ' || status FROM ledger_order",
        "SELECT recipient, subject FROM mail",
    ),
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
        table = _TABLES.get(operation.route, "transfers")
        for pk in {answer.row for answer in told} - {None}:
            caller, *what = rows.get((table, pk), (operation.caller,))
            misdirected += caller != operation.caller
            lost += what != [operation.key, operation.amount]
    broken = {
        "operations with more than one effect": sum(count > 1 for count in effects.values()),
        "acknowledged successes that do not exist": lost,
        "results shown to the wrong caller": misdirected,
        "operations that did not succeed": sum(
            not has_succeeded(told) for told in answers.values()
        ),
        **{rule: query(sql)[0][0] for rule, sql in _MUST_BE_ZERO.items()},
        **_disagreements_with_providers(ledger),
    }
    if ledger.encryption_key:
        broken["results left unencrypted"] = query(_READABLE)[0][0]
    return broken


def has_succeeded(told):
    return bool(told) and all(answer.status in (201, 302) and answer.row for answer in told)


def assert_sound(ledger, answers):
    assert answers
    broken = {rule: count for rule, count in violations(ledger, answers).items() if count}
    assert not broken, broken


def _disagreements_with_providers(ledger):
    return {
        f"{what} missing or extra": _mismatches(
            ledger.postgres.query(ours), ledger.provider(theirs)
        )
        for what, (ours, theirs) in _AT_THE_PROVIDERS.items()
    }


def _mismatches(expected, found):
    expected, found = Counter(expected), Counter(found)
    return ((expected - found) + (found - expected)).total()
