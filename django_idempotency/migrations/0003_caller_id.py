from django.db import migrations, models

from . import Repeatable

_OPERATIONS = [
    migrations.AddField(
        model_name="record",
        name="caller_id",
        field=models.TextField(null=True),
    ),
    migrations.AddField(
        model_name="reconciliation",
        name="caller_id",
        field=models.TextField(null=True),
    ),
    migrations.AlterField(
        model_name="reconciliation",
        name="action",
        field=models.CharField(
            choices=[
                ("released", "Released"),
                ("completed", "Completed"),
                ("erased", "Response erased"),
                ("late_result", "Late result"),
                ("user_erased", "User erased"),
            ],
            max_length=11,
            verbose_name="action",
        ),
    ),
]


class Migration(migrations.Migration):
    dependencies = [
        ("django_idempotency", "0002_functions_and_steps"),
    ]

    operations = [Repeatable(_OPERATIONS)]
