"""The schemas of django-tenants. Without it, each database has one place, whose name is empty."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import connections
from django.db.models import Q, QuerySet

from .. import _settings
from ..models import QueuedCall


def _public_schema() -> str:
    return getattr(settings, "PUBLIC_SCHEMA_NAME", "public")


def tenant_schema(alias: str) -> str:
    """Empty without django-tenants, which switches only one connection unless told otherwise."""
    own = getattr(connections[alias], "schema_name", "")
    if own and own != _public_schema():
        return own
    return getattr(connections[_settings.tenant_database()], "schema_name", own)


def of_this_tenant(alias: str) -> Q:
    """With the rows that name no tenant."""
    return Q(schema_name=None) | Q(schema_name__in=("", tenant_schema(alias)))


def seen_from_here(alias: str) -> Q:
    """What an operator may see of a table that tenants share. From the public schema, all."""
    return Q() if tenant_schema(alias) in ("", _public_schema()) else of_this_tenant(alias)


def current_schema() -> str:
    if not apps.is_installed("django_tenants"):
        return ""
    return connections[_django_tenants().get_tenant_database_alias()].schema_name  # type: ignore[attr-defined]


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
    return _django_tenants().schema_context(schema, database=alias) if schema else nullcontext()


def as_at_claim(connection: Any, tenant: Any) -> AbstractContextManager:
    """Back in the schema of the record, which the handler or a view's `dispatch` may have left."""
    if tenant is None or connection.schema_name == tenant.schema_name:
        return nullcontext()
    return _django_tenants().tenant_context(tenant, database=connection.alias)


def is_shared(schema: str) -> bool:
    return not schema or schema == _django_tenants().get_public_schema_name()


class TenantGone(Exception):
    """Its row or its schema is. PostgreSQL would go on in the public schema."""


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
