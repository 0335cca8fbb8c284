"""Compares what each client asked for and was told with the ledger and the providers, by SQL."""

from collections import Counter

from tests.faults.audit import imbalances

_ROWS = """
SELECT 'transfers', t.id, owner_id, reference, amount
    FROM ledger_transfer t JOIN ledger_account a ON a.id = source_id
UNION ALL SELECT 'payouts', p.id, owner_id, reference, amount
    FROM ledger_payout p JOIN ledger_account a ON a.id = account_id
UNION ALL SELECT 'checkout', id, owner_id, reference, amount FROM ledger_order
"""
_UNFINISHED = """
SELECT count(*) FROM django_idempotency_record WHERE state IN ('running', 'indeterminate')
"""
# Nearly every result quotes its key, with which a step's key begins and a task's ends.
_READABLE = """
SELECT count(*) FROM (
    SELECT key, response_body FROM django_idempotency_record
    UNION ALL SELECT key, response_body FROM django_idempotency_reconciliation
) stored
WHERE position(convert_to(substring(key FROM '[0-9a-f-]{36}'), 'UTF8') IN response_body) > 0
"""
_SETTLED = """
SELECT operator, view_name, action, note, count(*) FROM django_idempotency_reconciliation
GROUP BY 1, 2, 3, 4
"""
_NEEDED_A_PERSON = """
SELECT count(DISTINCT digest) FROM django_idempotency_reconciliation WHERE operator = 'person'
"""


def violations(deployment, answers):
    """How often each rule is broken, given each operation's final answers."""
    query = deployment.postgres.query
    rows = {(table, pk): tuple(row) for table, pk, *row in query(_ROWS)}
    effects = Counter((caller, key) for caller, key, _ in rows.values())
    lost = misdirected = 0
    for operation, told in answers.items():
        table = operation.route if operation.route in ("payouts", "checkout") else "transfers"
        for pk in {answer.row for answer in told} - {None}:
            caller, *what = rows.get((table, pk), (operation.caller,))
            misdirected += caller != operation.caller
            lost += what != [operation.key, operation.amount]
    return {
        "operations with more than one effect": sum(count > 1 for count in effects.values()),
        "acknowledged successes that do not exist": lost,
        "results shown to the wrong caller": misdirected,
        "operations that did not succeed": sum(
            len(told) < operation.copies or any(answer.row is None for answer in told)
            for operation, told in answers.items()
        ),
        **imbalances(deployment),
        **_checkout_violations(deployment),
        "records left unfinished": query(_UNFINISHED)[0][0],
        "results left unencrypted": query(_READABLE)[0][0],
    }


def _checkout_violations(deployment):
    orders = deployment.postgres.query("SELECT id, card, amount, charge, email FROM ledger_order")
    charges = deployment.provider("SELECT card, amount, 'ch_' || rowid FROM charge")
    mails = deployment.provider("SELECT recipient, subject FROM mail")
    return {
        "charges missing or extra": _mismatches([order[1:4] for order in orders], charges),
        "mails missing or extra": _mismatches(
            [(email, f"Order {pk} is paid") for pk, *_, email in orders], mails
        ),
    }


def _mismatches(expected, found):
    expected, found = Counter(expected), Counter(found)
    return ((expected - found) + (found - expected)).total()


def interventions(deployment):
    """What the audit trail says that a person and the reconciler had to do."""
    counts = Counter()
    counts["operations that needed a person"] = deployment.postgres.query(_NEEDED_A_PERSON)[0][0]
    for operator, view, action, note, count in deployment.postgres.query(_SETTLED):
        if operator == "person":
            counts[f"person: {view}, {note}"] += count
        else:
            who = "slow worker" if action == "late_result" else "reconciler"
            counts[f"{who}: {view} {action}"] += count
    return counts
