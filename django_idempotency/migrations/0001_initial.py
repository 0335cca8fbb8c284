from typing import Any

from django.db import migrations, models
from django.db.models import Q

from . import Repeatable, choices

_MODES = choices("reservation", "receipt")
_STATES = choices("running", "indeterminate", "completed", "hook_failed")
_ACTIONS = [
    ("released", "Released"),
    ("completed", "Completed"),
    ("erased", "Response erased"),
    ("late_result", "Late result"),
]
_PERMISSIONS = (
    ("reconcile", "Can release or complete an indeterminate reservation"),
    ("view_response", "Can view stored responses"),
    ("erase_response", "Can erase stored responses"),
)
_UNFINISHED = Q(expires_at=None, response_body=None, response_status=None) & (
    Q(state="running") | Q(mode="reservation", state="indeterminate")
)
_FINISHED = Q(response_status__isnull=False) & (
    Q(state="completed") | Q(mode="receipt", state="hook_failed")
)
_HAS_DEADLINE = Q(mode="receipt") | Q(abandon_at__isnull=False, mode="reservation")
_POSSIBLE = models.CheckConstraint(
    condition=(_UNFINISHED | _FINISHED) & _HAS_DEADLINE, name="idempotency_possible_state"
)


def _shared_fields() -> list[Any]:
    return [
        ("key", models.CharField(max_length=255, verbose_name="key")),
        ("command_id", models.UUIDField(verbose_name="command id")),
        ("request_id", models.CharField(max_length=128, verbose_name="request id")),
        ("actor", models.TextField(verbose_name="caller")),
        ("view_name", models.TextField(verbose_name="view")),
        ("method", models.TextField(verbose_name="method")),
        ("path", models.TextField(verbose_name="path")),
        ("failure", models.TextField(blank=True, verbose_name="failure")),
        ("notes", models.JSONField(blank=True, default=dict, verbose_name="notes")),
        ("response_status", models.SmallIntegerField(null=True, verbose_name="status")),
        ("response_headers", models.TextField(blank=True, verbose_name="headers")),
        ("response_body", models.BinaryField(null=True, verbose_name="body")),
    ]


def _viewable(one: str, many: str) -> dict[str, Any]:
    return {"verbose_name": one, "verbose_name_plural": many, "default_permissions": ("view",)}


def _index(model: str, name: str, *fields: str) -> migrations.AddIndex:
    """Apart from its table, or Django would create it after `Repeatable` has ended."""
    return migrations.AddIndex(model, models.Index(fields=fields, name=f"idempotency_{name}"))


def _proxy(name: str, noun: str, **options: Any) -> migrations.CreateModel:
    options |= {"proxy": True, **_viewable(noun, f"{noun}s")}
    return migrations.CreateModel(name, [], options, bases=("django_idempotency.record",))


_OPERATIONS = [
    migrations.CreateModel(
        "Reconciliation",
        [
            *_shared_fields(),
            ("id", models.UUIDField(primary_key=True, serialize=False)),
            ("digest", models.UUIDField()),
            ("mode", models.CharField(choices=_MODES, max_length=11)),
            ("action", models.CharField(choices=_ACTIONS, max_length=11, verbose_name="action")),
            ("operator", models.TextField(blank=True, verbose_name="operator")),
            ("note", models.TextField(blank=True, verbose_name="note")),
            ("created_at", models.DateTimeField(verbose_name="time")),
        ],
        _viewable("audit entry", "audit trail"),
    ),
    migrations.CreateModel(
        "Record",
        [
            *_shared_fields(),
            ("digest", models.UUIDField(primary_key=True, serialize=False)),
            ("fingerprint", models.TextField()),
            ("mode", models.CharField(choices=_MODES, max_length=11)),
            ("state", models.CharField(choices=_STATES, max_length=13)),
            ("object_hidden", models.BooleanField(default=False)),
            ("retention", models.DurationField(null=True)),
            ("created_at", models.DateTimeField(verbose_name="start time")),
            ("abandon_at", models.DateTimeField(null=True)),
            ("completed_at", models.DateTimeField(null=True, verbose_name="completed")),
            ("expires_at", models.DateTimeField(null=True, verbose_name="expires")),
        ],
        {"default_permissions": (), "constraints": [_POSSIBLE]},
    ),
    _index("reconciliation", "audit_digest", "digest"),
    _index("reconciliation", "audit_key", "key"),
    _index("reconciliation", "audit_command_id", "command_id"),
    _index("reconciliation", "audit_request_id", "request_id"),
    _index("reconciliation", "audit_created", "created_at"),
    _index("record", "key", "key"),
    _index("record", "command_id", "command_id"),
    _index("record", "request_id", "request_id"),
    _index("record", "mode_created", "mode", "created_at"),
    _index("record", "state_expires", "state", "expires_at"),
    _proxy("CommandReceipt", "receipt"),
    _proxy("Reservation", "reservation", permissions=_PERMISSIONS),
]


class Migration(migrations.Migration):
    initial = True

    operations = [Repeatable(_OPERATIONS)]
