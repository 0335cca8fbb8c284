"""Two encryption keys, and what the tables hold."""

from base64 import urlsafe_b64encode
from io import StringIO

from django.core.management import call_command
from rest_framework.response import Response

from django_idempotency.models import Reconciliation, Record

OLD_KEY = urlsafe_b64encode(bytes(range(32))).decode()
NEW_KEY = urlsafe_b64encode(bytes(range(224, 256))).decode()
SECRET = "tok-4f1d-very-secret"


def tell_secret(request):
    request.idempotency.note(reference="pay_77")
    return Response({"token": SECRET}, 201, headers={"X-Token": SECRET})


def reencrypt(*arguments):
    call_command("idempotency_reencrypt", *arguments, stdout=(output := StringIO()))
    return output.getvalue()


def stored(using="default"):
    """Every value of every record and audit entry, as text."""
    rows = [
        row for model in (Record, Reconciliation) for row in model.objects.using(using).values()
    ]
    values = (value for row in rows for value in row.values())
    return " ".join(str(bytes(v) if isinstance(v, memoryview) else v) for v in values)
