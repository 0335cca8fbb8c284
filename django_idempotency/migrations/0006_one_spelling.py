"""Format 1.1 spelled some modes and states in a second way, to hide those rows from 1.0."""

from typing import Any

from django.db import migrations
from django.db.models import Case, F, Q, Value, When

_MODES = {"fn_receipt": "receipt", "fn_reserved": "reservation", "fn_resuming": "resumable"}
_BATCH_SIZE = 5000


def _respell(apps: Any, editor: Any) -> None:
    records = apps.get_model("django_idempotency", "Record").objects.using(editor.connection.alias)
    modes = [When(mode=old, then=Value(new)) for old, new in _MODES.items()]
    step, function = When(operation_id__isnull=False, then=Value("step")), Value("function")
    plain = {
        "kind": Case(step, When(method="", then=function), default=Value("request")),
        "mode": Case(*modes, default="mode"),
        "state": Case(When(state="done", then=Value("completed")), default="state"),
    }
    respelled, rest = Q(mode__in=_MODES) | Q(state="done"), records
    while last := list(rest.order_by("pk").values_list("pk", flat=True)[_BATCH_SIZE:][:1]):
        rest.filter(respelled, pk__lte=last[0]).update(**plain)
        rest = records.filter(pk__gt=last[0])
    rest.filter(respelled).update(**plain)
    # A statement committed these halfway, and 1.0 left them where no operator could reach them.
    stranded = records.filter(mode="receipt", state="running")
    stranded.update(mode="reservation", abandon_at=F("created_at"))


class Migration(migrations.Migration):
    atomic = False  # Each batch commits, and a second run does what is left.

    dependencies = [("django_idempotency", "0005_format_2")]

    operations = [migrations.RunPython(_respell, hints={"model_name": "record"})]
