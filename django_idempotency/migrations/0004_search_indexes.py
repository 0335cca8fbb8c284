"""Indexes for a search by caller and by path. MariaDB cannot index an expression."""

from django.db import migrations

from . import search_indexes

_EXPRESSIONS = {
    "idempotency_caller": "lower(left(split_part(actor, ',', 1), 200))",
    "idempotency_endpoint": "left(coalesce(nullif(path, ''), view_name), 200)",
}


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_idempotency", "0003_caller_id")]

    operations = [
        migrations.RunPython(
            search_indexes(_EXPRESSIONS), search_indexes({}), hints={"model_name": "record"}
        )
    ]
