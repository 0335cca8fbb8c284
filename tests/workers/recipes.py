"""The manual's tasks, as written, in a process that dies when a file tells it to."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import django
from celery import Celery

django.setup()

from django.db.models.signals import post_save  # noqa: E402
from django.urls import path  # noqa: E402

from django_idempotency import signals  # noqa: E402
from example_project.ledger.models import Deposit  # noqa: E402
from tests.support.manual import examples  # noqa: E402

app = Celery(broker=os.environ.get("BROKER_URL"), backend=os.environ.get("BROKER_URL"))

for code in examples("docs/tasks.md"):
    exec(code)

urlpatterns = [path("bonus/", globals()["claim_bonus"])]


def die_if_asked(moment):
    with suppress(FileNotFoundError):
        Path(os.environ["EXAMPLE_DATA_DIR"], moment).unlink()
        os.kill(os.getpid(), signal.SIGKILL)


post_save.connect(lambda **kwargs: die_if_asked("before_commit"), Deposit, weak=False)
post_save.connect(
    lambda **kwargs: die_if_asked("queued"), "django_tasks_database.DBTaskResult", weak=False
)
signals.completed.connect(lambda **kwargs: die_if_asked("after_commit"), weak=False)
