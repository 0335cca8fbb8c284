from django.db import migrations, models

from . import Repeatable

_ACTIONS = [
    ("released", "Released"),
    ("completed", "Completed"),
    ("erased", "Response erased"),
    ("late_result", "Late result"),
    ("user_erased", "User erased"),
]
_OPERATIONS = [
    migrations.AddField("record", "caller_id", models.TextField(null=True)),
    migrations.AddField("reconciliation", "caller_id", models.TextField(null=True)),
    migrations.AlterField(
        "reconciliation", "action", models.CharField("action", choices=_ACTIONS, max_length=11)
    ),
]


class Migration(migrations.Migration):
    dependencies = [("django_idempotency", "0002_functions_and_steps")]

    operations = [Repeatable(_OPERATIONS)]
