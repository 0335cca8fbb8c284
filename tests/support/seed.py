"""Fills PostgreSQL with records like those of a month of traffic."""

from django.db import connection

_SEED = """
INSERT INTO django_idempotency_record (
    key_digest, fingerprint, mode, state, key, command_id, request_id, actor, view_name, method,
    path, failure, notes, object_hidden, retention, created_at, abandon_at, completed_at, expiry,
    response_status, response_headers, response_body,
    caller_id, schema_name, store_response, abandon_after
)
SELECT gen_random_uuid(), 'v1:' || encode(sha256(n::text::bytea), 'hex'), mode, state,
    gen_random_uuid(), id, id, 'alice', 'transfer-list', 'POST', '/transfers/',
    '', '{}', false, interval '24 hours', at, at,
    CASE WHEN done THEN at END, CASE WHEN done THEN at + interval '24 hours' END,
    CASE WHEN done THEN 201 END,
    '{"Content-Type": "application/json", "Allow": "POST, OPTIONS"}',
    CASE WHEN done THEN convert_to(rpad(n::text, 100, '.'), 'UTF8') END,
    'user:1000', '', true, interval '5 minutes'
FROM generate_series(1, %(count)s) n,
LATERAL (
    SELECT now() - interval '30 days' * (1 - n::float / %(count)s) AS at,
        -- Like real ids, these begin with a time, and come after every id in the table.
        (lpad(to_hex((extract(epoch FROM now()) * 1000)::bigint + n), 12, '0')
            || left(md5(n::text), 20))::uuid AS id,
        CASE WHEN mod(n, 2) = 0 THEN 'reservation' ELSE 'receipt' END AS mode,
        CASE mod(n, %(count)s / 50)
            WHEN 0 THEN 'indeterminate' WHEN 1 THEN 'hook_failed' ELSE 'completed'
        END AS state
) derived,
LATERAL (SELECT state <> 'indeterminate' AS done) finished
"""


# By the last digit of its command id, a completed record becomes one of the other kinds.
_MIX = """
UPDATE django_idempotency_record SET kind = 'function', mode = kinds.mode, response_status = NULL,
    view_name = 'invoice.apply', actor = '', method = '', path = ''
FROM (VALUES ('[045]', 'receipt'), ('1', 'reservation'), ('2', 'resumable')) kinds (tail, mode)
WHERE state = 'completed' AND right(command_id::text, 1) ~ tail;
UPDATE django_idempotency_record SET mode = 'resumable'
WHERE state = 'completed' AND right(command_id::text, 1) = '3'
"""


def seed(count, *, every_kind=False):
    """Half are receipts. Fifty are indeterminate, fifty have a failed hook, most have expired."""
    with connection.cursor() as cursor:
        cursor.execute(_SEED, {"count": count})
        if every_kind:
            cursor.execute(_MIX)
        cursor.execute("VACUUM ANALYZE django_idempotency_record")
