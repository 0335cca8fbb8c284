"""The system check of the IDEMPOTENCY_* settings, and of the `once` functions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from .. import _settings, queues
from .._calls import registry
from .._encryption import keyring
from .._http.policy import Fault, Policy
from .._http.refusals import is_header_name
from .._text import dotted_name


def as_error(fault: Fault, obj: str | None = None) -> checks.CheckMessage:
    return checks.Error(fault.problem, hint=fault.fix, obj=obj, id=f"django_idempotency.{fault.id}")


def _are_aliases(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    has_repeats = len(set(value)) < len(value)
    return not has_repeats and all(alias in connections for alias in value)


def _is_optional_callable(value: object) -> bool:
    return value is None or callable(value)


class _Setting(NamedTuple):
    check_id: str
    name: str
    # It may raise ImportError or ImproperlyConfigured.
    read: Callable[[], object]
    # It completes the hint "Set it to ...".
    expected: str
    # By default, a value is valid if it can be read.
    is_valid: Callable[[object], bool] = lambda value: True

    def problem(self) -> str | None:
        try:
            if not self.is_valid(self.read()):
                return f"{self.name} has an unusable value."
        except ImportError as error:
            return f"{self.name} cannot be imported: {error}"
        except ImproperlyConfigured as error:
            return str(error)
        return None


_SETTINGS = [
    _Setting(
        "E001",
        "IDEMPOTENCY_POLICY",
        read=_settings.policy,
        expected="the dotted path of a Policy",
        is_valid=lambda value: isinstance(value, Policy),
    ),
    _Setting(
        "E002",
        "IDEMPOTENCY_SCOPE",
        read=_settings.scope,
        expected="the dotted path of a callable(request)",
        is_valid=callable,
    ),
    _Setting(
        "E003",
        "IDEMPOTENCY_DATABASES",
        read=_settings.databases,
        expected="a list of aliases from DATABASES, each named once",
        is_valid=_are_aliases,
    ),
    _Setting(
        "E004",
        "IDEMPOTENCY_REQUEST_ID_HEADER",
        read=_settings.request_id_header,
        expected='a header name, such as "X-Request-Id"',
        is_valid=is_header_name,
    ),
    _Setting(
        "E005",
        "IDEMPOTENCY_MAX_RESPONSE_BYTES",
        read=_settings.max_response_bytes,
        expected="a positive whole number",
        is_valid=lambda value: type(value) is int and value > 0,
    ),
    _Setting(
        "E006",
        "IDEMPOTENCY_RECONCILER",
        read=_settings.reconciler,
        expected="None or the dotted path of a callable(reservation)",
        is_valid=_is_optional_callable,
    ),
    _Setting(
        "E023",
        "IDEMPOTENCY_ENCRYPTION_KEYS",
        read=keyring,
        expected="a list of keys, each 32 random bytes in URL-safe base64, "
        "and install the encryption extra",
    ),
    _Setting(
        "E024",
        "IDEMPOTENCY_AUDIT_RETENTION",
        read=_settings.audit_retention,
        expected="None, or a timedelta from zero to 100 years",
    ),
    _Setting(
        "E040",
        "IDEMPOTENCY_QUEUE",
        read=_settings.queue,
        expected="None or the dotted path of a callable(call_id)",
        is_valid=_is_optional_callable,
    ),
]


def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    errors = []
    for setting in _SETTINGS:
        problem = setting.problem()
        if problem:
            fault = Fault(setting.check_id, problem, f"Set it to {setting.expected}.")
            errors.append(as_error(fault))
    with suppress(Exception):  # A module that is broken says so when a worker needs it.
        registry.import_functions()
    errors += map(as_error, _faults_of_namesakes())
    if not errors and _settings.queue() is queues.django_tasks:
        errors += map(as_error, _faults_of_task_backend())
    return errors


def _faults_of_namesakes() -> list[Fault]:
    faults = {}
    for function in registry.all_functions():
        namesakes = registry.namesakes_of(function)
        if namesakes:
            paths = sorted(dotted_name(each.body) for each in [function, *namesakes])
            problem = f"{' and '.join(paths)} are each once({function.name!r}), so they share keys."
            faults[function.name] = Fault("E043", problem, "Give each a name of its own.")
    return list(faults.values())


def _faults_of_task_backend() -> list[Fault]:
    """Django's default back end would run each call inside the request that queued it."""
    backend = getattr(settings, "TASKS", {}).get("default", {})
    if backend.get("BACKEND", "ImmediateBackend").endswith("ImmediateBackend"):
        problem = "IDEMPOTENCY_QUEUE sends to django.tasks, whose back end has no worker."
        fix = 'Give TASKS["default"] a back end that has one, or unset IDEMPOTENCY_QUEUE.'
        return [Fault("E041", problem, fix)]
    admitted = backend.get("QUEUES", ["default"])
    if not admitted:
        return []  # An empty list admits any name.
    used = {"default", *(function.queue for function in registry.all_functions() if function.queue)}
    return [
        Fault(
            "E042",
            f"IDEMPOTENCY_QUEUE sends to the queue {name!r} of django.tasks, which has none.",
            'Add it to TASKS["default"]["QUEUES"].',
        )
        for name in sorted(used - set(admitted))
    ]
