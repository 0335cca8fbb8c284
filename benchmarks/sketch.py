"""The least that a receipt can cost: two narrow statements, and none of the product."""

import json
from hashlib import sha256

from django.db import connection, transaction
from django.http import HttpResponse

from .views import Plain


class Sketch(Plain):
    def post(self, request):
        key = f"{request.user.pk}:{request.headers['Idempotency-Key']}"
        claim = "INSERT INTO sketch (key, hash) VALUES (%s, %s) ON CONFLICT DO NOTHING"
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(claim, [key, sha256(request.body).hexdigest()])
            if not cursor.rowcount:
                cursor.execute("SELECT body FROM sketch WHERE key = %s", [key])
                return HttpResponse(cursor.fetchone()[0], status=201)
            response = self.create(request)
            body = json.dumps(response.data)
            cursor.execute("UPDATE sketch SET body = %s WHERE key = %s", [body, key])
            return response


def view():
    with connection.cursor() as cursor:
        cursor.execute("CREATE TABLE sketch (key text PRIMARY KEY, hash text, body text)")
    return Sketch.as_view()
