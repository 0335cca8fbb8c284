"""Values for IDEMPOTENCY_QUEUE, and what a task on a queue of your own calls."""

from collections import deque
from contextlib import suppress
from functools import cache
from typing import Any

__all__ = ["celery", "django_tasks", "run"]

# A request waits for the broker, so the wait is short. The worker sends again what did not arrive.
_TIMEOUT_SECONDS = 1


def run(call_id: str) -> None:
    """Make one attempt at a queued call. Call this from the task on your own queue.

    It does nothing if the call is finished or not due, so a message may safely come twice.

    Args:
        call_id: The id that the IDEMPOTENCY_QUEUE function was given.
    """
    from ._calls import sweeping

    sweeping.serve_by_id(str(call_id))


def celery(call_id: str, queue: str | None = None) -> None:
    """Send a queued call to Celery, as the task `django_idempotency.run_call`.

    Name this function in IDEMPOTENCY_QUEUE, also for Celery's workers. It gives each broker about
    a second, and raises the broker's error after that. `idempotency_worker` then sends it again.

    Args:
        call_id: The id of the queued call.
        queue: The function's `queue`. Without one, Celery's own routing chooses.
    """
    from kombu.exceptions import OperationalError

    brokers = _brokers()
    *earlier, last = brokers
    for url in earlier:
        with suppress(OperationalError):
            return _send_to_broker(url, call_id, queue)
        brokers.rotate(-1)  # The next call begins with a broker that has not just failed.
    return _send_to_broker(last, call_id, queue)


@cache
def _brokers() -> deque[str | None]:
    """Celery would turn to a failover broker only if it were allowed to wait for the first."""
    return deque(_celery_task().app.connection_for_write().alt or [None])


def _send_to_broker(url: str | None, call_id: str, queue: str | None) -> None:
    from kombu.pools import producers

    task = _celery_task()
    # Each of Celery's transports has its own names for its time-outs.
    timeouts = ("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout")
    connection = task.app.connection_for_write(
        url,
        connect_timeout=_TIMEOUT_SECONDS,
        transport_options={**dict.fromkeys(timeouts, _TIMEOUT_SECONDS), "max_retries": 0},
    )
    with producers[connection].acquire(block=True, timeout=_TIMEOUT_SECONDS) as producer:
        task.apply_async([call_id], queue=queue, producer=producer, retry=False)


def django_tasks(call_id: str, queue: str | None = None) -> None:
    """Send a queued call to the default back end of `django.tasks`.

    Name this function in IDEMPOTENCY_QUEUE. Before Django 6.0 it needs the django-tasks package.

    Args:
        call_id: The id of the queued call.
        queue: The function's `queue`, if it names one.
    """
    from ._django_task import run_call

    run_call.using(queue_name=queue).enqueue(call_id)


@cache
def _celery_task() -> Any:
    from celery import shared_task

    return shared_task(name="django_idempotency.run_call", ignore_result=True)(run)
