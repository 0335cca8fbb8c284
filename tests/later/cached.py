"""A project that has django-cachalot. It prints whose queries reach the database a second time."""

import sys

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext


def is_read_again(records):
    list(records.all())
    with CaptureQueriesContext(connection) as queries:
        list(records.all())
    return bool(queries)


def main(*apps):
    settings.configure(
        INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth", *apps],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
        CACHALOT_UNCACHABLE_APPS=["contenttypes"],
    )
    django.setup()
    call_command("migrate", verbosity=0)

    from django.contrib.auth.models import User
    from django.contrib.contenttypes.models import ContentType

    from django_idempotency.models import QueuedCall, Record

    queries = {
        "users": User.objects.all(),
        "types": ContentType.objects.all(),
        "calls": QueuedCall.objects.due(),
        "records": Record.objects.indeterminate(),
    }
    print(*(name for name, records in queries.items() if is_read_again(records)))


if __name__ == "__main__":
    main(*sys.argv[1:])
