"""The codes of refusals. Clients branch on them, so they never change."""

KEY_REQUIRED = "idempotency_key_required"
KEY_INVALID = "idempotency_key_invalid"
CONFLICT = "idempotency_conflict"
RESPONSE_GONE = "idempotency_response_gone"
IN_PROGRESS = "idempotency_in_progress"
INDETERMINATE = "idempotency_indeterminate"
UNAVAILABLE = "idempotency_unavailable"

RETRYABLE = frozenset({IN_PROGRESS, UNAVAILABLE})
