"""The manual's Celery task as it is written, and again around a reservation."""

from celery import shared_task

from tests.support.manual import examples
from tests.support.servers import wait_until

from .celery_app import app

(RECIPE,) = [code for code in examples("docs/tasks.md") if "shared_task" in code]


@shared_task
def send_statement(payment_id):
    return f"statement {payment_id}"


class Payment:
    """The model cannot be imported until Celery has set Django up."""

    def __getattr__(self, name):
        from . import models

        return getattr(models.Payment, name)


def load(mode):
    names = {"__name__": mode, "Payment": Payment(), "send_statement": send_statement}
    exec(RECIPE.replace('"receipt"', f'"{mode}"'), names)
    return names["apply_invoice_task"]


TASKS = {mode: load(mode) for mode in ("receipt", "reservation")}


def apply(mode, invoice_id, **options):
    task_id = TASKS[mode].apply_async([invoice_id, 70], **options).id
    # Not get(), since a task that passed its time limit shows as failed until it has run again.
    wait_until(lambda: app.AsyncResult(task_id).successful(), "the task to succeed", seconds=50)
    return app.AsyncResult(task_id).result
