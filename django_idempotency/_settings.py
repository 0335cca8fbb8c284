"""The project's settings. `override_settings` works, since it empties the cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.db import DEFAULT_DB_ALIAS, router
from django.dispatch import receiver
from django.utils.module_loading import import_string

if TYPE_CHECKING:
    from ._http.policy import Policy

_DAYS_IN_A_CENTURY = 36_525


def policy() -> Policy:
    return _imported("IDEMPOTENCY_POLICY", "django_idempotency.presets.RESERVATION")


@cache
def scope() -> Callable[[Any], str]:
    return _imported("IDEMPOTENCY_SCOPE", "django_idempotency.scopes.per_credential")


def scope_is_set() -> bool:
    return hasattr(settings, "IDEMPOTENCY_SCOPE")


def reconciler() -> Callable[[Any], object] | None:
    return _imported("IDEMPOTENCY_RECONCILER", None)


def queue() -> Callable[[str], object] | None:
    return _imported("IDEMPOTENCY_QUEUE", None)


def default_database() -> str:
    if not router.routers:
        return DEFAULT_DB_ALIAS
    return router.db_for_write(apps.get_model("django_idempotency", "Record"))


@cache
def only_database() -> str | None:
    """The database of every operation without `using`, or None if a router has to be asked."""
    return None if router.routers else database(None)


@cache
def tenant_database() -> str:
    """The database whose connection django-tenants switches."""
    return _read("TENANT_DB_ALIAS", DEFAULT_DB_ALIAS)


def databases() -> Sequence[str]:
    aliases = _read("IDEMPOTENCY_DATABASES", None)
    return [default_database()] if aliases is None else aliases


def database(using: str | Callable[..., str] | None, /, *args: Any, **kwargs: Any) -> str:
    """Where an operation's record is. A callable `using` gets the arguments."""
    if using is None:
        alias = default_database()
    elif callable(using):
        alias = using(*args, **kwargs)
    else:
        alias = using
    if alias is None or alias not in databases():
        raise ImproperlyConfigured(
            f"This operation's key would be stored in the database {alias!r}, which the admin and "
            "the purge would miss. Add it to IDEMPOTENCY_DATABASES."
        )
    return alias


def chosen_databases(alias: str | None) -> Sequence[str]:
    """The one database that a command was given, or else all that hold keys."""
    if alias is None:
        return databases()
    if alias not in databases():
        raise ValueError(f"{alias!r} is not in IDEMPOTENCY_DATABASES ({', '.join(databases())}).")
    return [alias]


@cache
def request_id_header() -> str:
    return _read("IDEMPOTENCY_REQUEST_ID_HEADER", "X-Request-Id")


@cache
def max_response_bytes() -> int:
    return _read("IDEMPOTENCY_MAX_RESPONSE_BYTES", 10 * 1024 * 1024)


def audit_retention() -> timedelta | None:
    retention = _read("IDEMPOTENCY_AUDIT_RETENTION", None)
    if retention is None:
        return None
    if isinstance(retention, timedelta) and 0 <= retention.days <= _DAYS_IN_A_CENTURY:
        return retention
    raise ImproperlyConfigured("IDEMPOTENCY_AUDIT_RETENTION has an unusable value.")


@cache
def _read(name: str, default: Any) -> Any:
    return getattr(settings, name, default)


@cache
def _imported(name: str, default: str | None) -> Any:
    value = _read(name, default)
    return import_string(value) if isinstance(value, str) else value


@receiver(setting_changed)
def _forget(**kwargs: Any) -> None:
    for cached in (
        _read,
        _imported,
        scope,
        request_id_header,
        max_response_bytes,
        only_database,
        tenant_database,
    ):
        cached.cache_clear()
