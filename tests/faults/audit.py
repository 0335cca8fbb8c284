"""What must be true of the ledger, whatever happened to it."""

from collections import Counter

from .ledger import ACCOUNTS, OPENING_BALANCE

_WRONG_BALANCES = f"""
SELECT count(*) FROM ledger_account a WHERE balance <> {OPENING_BALANCE}
    + (SELECT coalesce(sum(amount), 0) FROM ledger_transfer WHERE target_id = a.id)
    - (SELECT coalesce(sum(amount), 0) FROM ledger_transfer WHERE source_id = a.id)
    - (SELECT coalesce(sum(amount), 0) FROM ledger_payout WHERE account_id = a.id)
"""
_MONEY = """
SELECT (SELECT sum(balance) FROM ledger_account)
    + (SELECT coalesce(sum(amount), 0) FROM ledger_payout)
"""
_RECEIPTS_WITHOUT_EFFECT = """
SELECT count(*) FROM django_idempotency_record r WHERE mode = 'receipt'
    AND NOT EXISTS (SELECT FROM ledger_transfer WHERE command_id = r.command_id)
"""
_ROWS = (
    "SELECT reference, id FROM ledger_transfer UNION ALL SELECT reference, id FROM ledger_payout"
)


def imbalances(ledger):
    """How often each rule is broken that holds whatever the clients were told."""
    query = ledger.postgres.query
    held = Counter(key for (key,) in query("SELECT destination FROM ledger_payout"))
    paid = Counter(ledger.payments())
    return {
        "cents created or destroyed": abs(query(_MONEY)[0][0] - ACCOUNTS * OPENING_BALANCE),
        "balances that their movements do not explain": query(_WRONG_BALANCES)[0][0],
        "receipts without their effect": query(_RECEIPTS_WITHOUT_EFFECT)[0][0],
        "payouts on which ledger and provider disagree": len((held - paid) + (paid - held)),
    }


def violations(ledger, answers):
    """How often each rule is broken, given every final answer as (key, answer)."""
    effects = Counter(ledger.transfers() + ledger.payments())
    rows = set(ledger.postgres.query(_ROWS))
    successes = [(key, answer.data["id"]) for key, answer in answers if answer.status == 201]
    return {
        **imbalances(ledger),
        "keys with more than one effect": sum(count > 1 for count in effects.values()),
        "acknowledged successes that do not exist": sum(
            success not in rows or success[0] not in effects for success in successes
        ),
        "requests that never succeeded": len(answers) - len(successes),
    }


def assert_sound(ledger, answers):
    assert answers
    assert {rule: count for rule, count in violations(ledger, answers).items() if count} == {}
