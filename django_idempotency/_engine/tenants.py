"""The schemas of django-tenants. Without it, each database has one place, whose name is empty."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import connections
from django.db.models import Q, QuerySet

from .. import _settings
from ..models import IS_OF_FORMAT_1, QueuedCall


def _public_schema() -> str:
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


def _schema_name(alias: str) -> str:
    return getattr(connections[alias], "schema_name", "")


def schema_of(alias: str) -> str:
    """That of the current tenant, for a row in this database. Empty without django-tenants."""
    own = _schema_name(alias)
    if alias == _settings.tenant_database() or (own and own != _public_schema()):
        return own
    # django-tenants switches only one connection, unless it is told otherwise.
    return _schema_name(_settings.tenant_database()) or own


def of_this_tenant(alias: str) -> Q:
    """With the rows that name no tenant."""
    return IS_OF_FORMAT_1 | Q(schema_name__in=("", schema_of(alias)))


def seen_from_here(alias: str) -> Q:
    """What an operator may see of a table that tenants share. From the public schema, all."""
    if schema_of(alias) in ("", _public_schema()):
        return Q()
    return of_this_tenant(alias)


def current_schema() -> str:
    if not apps.is_installed("django_tenants"):
        return ""
    return _schema_name(_django_tenants().get_tenant_database_alias())


def places(aliases: Iterable[str]) -> list[tuple[str, str]]:
    """Each database and schema that has our tables."""
    found = []
    for alias in aliases:
        if not hasattr(connections[alias], "schema_name"):
            found.append((alias, ""))
            continue
        with connections[alias].cursor() as cursor:
            sql = "SELECT schemaname FROM pg_tables WHERE tablename = %s ORDER BY 1"
            cursor.execute(sql, [QueuedCall._meta.db_table])
            found += [(alias, schema) for (schema,) in cursor.fetchall()]
    return found


def in_place(alias: str, schema: str) -> AbstractContextManager:
    if not schema:
        return nullcontext()
    return _django_tenants().schema_context(schema, database=alias)


def back_in(alias: str, tenant: Any) -> AbstractContextManager:
    """In the schema of a record's tenant, which the handler or its view may have left."""
    if tenant is None or _schema_name(alias) == tenant.schema_name:
        return nullcontext()
    return _django_tenants().tenant_context(tenant, database=alias)


def is_shared(schema: str) -> bool:
    return not schema or schema == _django_tenants().get_public_schema_name()


class TenantGone(Exception):
    """The tenant's row or its schema is gone. PostgreSQL would go on in the public schema."""


def as_tenant(schema: str) -> AbstractContextManager:
    if not schema:
        return nullcontext()
    utils = _django_tenants()
    if is_shared(schema):  # It need not have a tenant's row.
        return utils.schema_context(schema)
    tenants: Any = QuerySet(utils.get_tenant_model(), using=utils.get_tenant_database_alias())
    tenant = tenants.filter(schema_name=schema).first()
    if tenant is None or not utils.schema_exists(schema):
        raise TenantGone
    return utils.tenant_context(tenant)


def _django_tenants() -> Any:
    from django_tenants import utils

    return utils
