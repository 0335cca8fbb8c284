"""The system check of the IDEMPOTENCY_* settings."""

from collections.abc import Callable
from typing import Any

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from .. import _settings
from .._encryption import keyring
from .._http.policy import Fault, Policy
from .._http.refusals import is_header_name


def as_error(fault: Fault, obj: str | None = None) -> checks.CheckMessage:
    return checks.Error(fault.problem, hint=fault.fix, obj=obj, id=f"django_idempotency.{fault.id}")


def _are_aliases(value: object) -> bool:
    return (
        isinstance(value, list | tuple)
        and 0 < len(value) == len(set(value))
        and all(alias in connections for alias in value)
    )


_SETTINGS: list[tuple[str, str, Callable[[], Any], Callable[[Any], bool], str]] = [
    ("E001", "POLICY", _settings.policy, lambda value: isinstance(value, Policy),
     "the dotted path of a Policy"),
    ("E002", "SCOPE", _settings.scope, callable,
     "the dotted path of a callable(request)"),
    ("E003", "DATABASES", _settings.databases, _are_aliases,
     "a list of aliases from DATABASES, each named once"),
    ("E004", "REQUEST_ID_HEADER", _settings.request_id_header, is_header_name,
     'a header name, such as "X-Request-Id"'),
    ("E005", "MAX_RESPONSE_BYTES", _settings.max_response_bytes,
     lambda value: type(value) is int and value > 0, "a positive whole number"),
    ("E006", "RECONCILER", _settings.reconciler, lambda value: value is None or callable(value),
     "None or the dotted path of a callable(reservation)"),
    ("E023", "ENCRYPTION_KEYS", keyring, bool,
     "a list of keys, each 32 random bytes in URL-safe base64, and install the encryption extra"),
    ("E024", "AUDIT_RETENTION", _settings.audit_retention, lambda value: True,
     "None, or a timedelta from zero to 100 years"),
    ("E040", "QUEUE", _settings.queue, lambda value: value is None or callable(value),
     "None or the dotted path of a callable(call_id)"),
]  # fmt: skip


def check_settings(**kwargs: Any) -> list[checks.CheckMessage]:
    errors = []
    for code, name, read, is_valid, expected in _SETTINGS:
        try:
            problem = None if is_valid(read()) else f"IDEMPOTENCY_{name} has an unusable value."
        except ImportError as cause:
            problem = f"IDEMPOTENCY_{name} cannot be imported: {cause}"
        except ImproperlyConfigured as cause:
            problem = str(cause)
        if problem:
            errors.append(as_error(Fault(code, problem, f"Set it to {expected}.")))
    return errors
