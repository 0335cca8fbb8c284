from django.db import migrations, models

from . import Repeatable

_OPERATIONS = [
    migrations.CreateModel(
        name="Reconciliation",
        fields=[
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
            ("id", models.UUIDField(primary_key=True, serialize=False)),
            ("digest", models.UUIDField()),
            (
                "mode",
                models.CharField(
                    choices=[("reservation", "Reservation"), ("receipt", "Receipt")],
                    max_length=11,
                ),
            ),
            (
                "action",
                models.CharField(
                    choices=[
                        ("released", "Released"),
                        ("completed", "Completed"),
                        ("erased", "Response erased"),
                        ("late_result", "Late result"),
                    ],
                    max_length=11,
                    verbose_name="action",
                ),
            ),
            ("operator", models.TextField(blank=True, verbose_name="operator")),
            ("note", models.TextField(blank=True, verbose_name="note")),
            ("created_at", models.DateTimeField(verbose_name="time")),
        ],
        options={
            "verbose_name": "audit entry",
            "verbose_name_plural": "audit trail",
            "default_permissions": ("view",),
        },
    ),
    migrations.CreateModel(
        name="Record",
        fields=[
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
            ("digest", models.UUIDField(primary_key=True, serialize=False)),
            ("fingerprint", models.TextField()),
            (
                "mode",
                models.CharField(
                    choices=[("reservation", "Reservation"), ("receipt", "Receipt")],
                    max_length=11,
                ),
            ),
            (
                "state",
                models.CharField(
                    choices=[
                        ("running", "Running"),
                        ("indeterminate", "Indeterminate"),
                        ("completed", "Completed"),
                        ("hook_failed", "Hook Failed"),
                    ],
                    max_length=13,
                ),
            ),
            ("object_hidden", models.BooleanField(default=False)),
            ("retention", models.DurationField(null=True)),
            ("created_at", models.DateTimeField(verbose_name="start time")),
            ("abandon_at", models.DateTimeField(null=True)),
            ("completed_at", models.DateTimeField(null=True, verbose_name="completed")),
            ("expires_at", models.DateTimeField(null=True, verbose_name="expires")),
        ],
        options={
            "default_permissions": (),
            "constraints": [
                models.CheckConstraint(
                    condition=models.Q(
                        models.Q(
                            models.Q(
                                ("expires_at", None),
                                ("response_body", None),
                                ("response_status", None),
                                models.Q(
                                    ("state", "running"),
                                    models.Q(("mode", "reservation"), ("state", "indeterminate")),
                                    _connector="OR",
                                ),
                            ),
                            models.Q(
                                ("response_status__isnull", False),
                                models.Q(
                                    ("state", "completed"),
                                    models.Q(("mode", "receipt"), ("state", "hook_failed")),
                                    _connector="OR",
                                ),
                            ),
                            _connector="OR",
                        ),
                        models.Q(
                            ("mode", "receipt"),
                            models.Q(("abandon_at__isnull", False), ("mode", "reservation")),
                            _connector="OR",
                        ),
                    ),
                    name="idempotency_possible_state",
                )
            ],
        },
    ),
    # Apart from their tables, or Django would create them after `Repeatable` has ended.
    migrations.AddIndex(
        "reconciliation", models.Index(fields=["digest"], name="idempotency_audit_digest")
    ),
    migrations.AddIndex(
        "reconciliation", models.Index(fields=["key"], name="idempotency_audit_key")
    ),
    migrations.AddIndex(
        "reconciliation", models.Index(fields=["command_id"], name="idempotency_audit_command_id")
    ),
    migrations.AddIndex(
        "reconciliation", models.Index(fields=["request_id"], name="idempotency_audit_request_id")
    ),
    migrations.AddIndex(
        "reconciliation", models.Index(fields=["created_at"], name="idempotency_audit_created")
    ),
    migrations.AddIndex("record", models.Index(fields=["key"], name="idempotency_key")),
    migrations.AddIndex(
        "record", models.Index(fields=["command_id"], name="idempotency_command_id")
    ),
    migrations.AddIndex(
        "record", models.Index(fields=["request_id"], name="idempotency_request_id")
    ),
    migrations.AddIndex(
        "record", models.Index(fields=["mode", "created_at"], name="idempotency_mode_created")
    ),
    migrations.AddIndex(
        "record", models.Index(fields=["state", "expires_at"], name="idempotency_state_expires")
    ),
    migrations.CreateModel(
        name="CommandReceipt",
        fields=[],
        options={
            "verbose_name": "receipt",
            "verbose_name_plural": "receipts",
            "proxy": True,
            "default_permissions": ("view",),
            "indexes": [],
            "constraints": [],
        },
        bases=("django_idempotency.record",),
    ),
    migrations.CreateModel(
        name="Reservation",
        fields=[],
        options={
            "verbose_name": "reservation",
            "verbose_name_plural": "reservations",
            "permissions": (
                ("reconcile", "Can release or complete an indeterminate reservation"),
                ("view_response", "Can view stored responses"),
                ("erase_response", "Can erase stored responses"),
            ),
            "proxy": True,
            "default_permissions": ("view",),
            "indexes": [],
            "constraints": [],
        },
        bases=("django_idempotency.record",),
    ),
]


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [Repeatable(_OPERATIONS)]
