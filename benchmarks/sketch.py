"""The least that a receipt can cost on the real table: its two queries, and none of the product."""

import json
from hashlib import sha256

from django.db import connection, transaction
from django.http import HttpResponse

from django_idempotency._ids import new_id

from .views import Plain

LOCK_AND_READ = """
SELECT pg_try_advisory_xact_lock(%s);
SELECT response_body FROM django_idempotency_record WHERE digest = %s
"""
INSERT = """
INSERT INTO django_idempotency_record (
    digest, fingerprint, key, command_id, request_id, actor, caller_id, path, response_body,
    mode, state, view_name, method, failure, notes, object_hidden, created_at, completed_at,
    response_status, response_headers
) VALUES (
    %s, %s, %s, %s, %s, %s, %s, %s, %s,
    'receipt', 'completed', 'sketch', 'POST', '', '{}', false, now(), now(),
    201, '{"Content-Type": "application/json"}'
)
"""


class Sketch(Plain):
    def post(self, request):
        key, user = request.META["HTTP_IDEMPOTENCY_KEY"], request.user
        digest = sha256(f"{user.pk}:{key}".encode()).hexdigest()[:32]
        fingerprint = sha256(request.body).hexdigest()
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(LOCK_AND_READ, [int(digest[:15], 16), digest])
            (is_locked,) = cursor.fetchone()
            cursor.nextset()
            if row := cursor.fetchone():
                return HttpResponse(row[0], status=201)
            if not is_locked:
                return HttpResponse(status=409)
            response, command_id = self.create(request), new_id()
            labels = [key, command_id, command_id, user.username, str(user.pk), request.path]
            cursor.execute(INSERT, [digest, fingerprint, *labels, json.dumps(response.data)])
            return response
