"""A project that only other processes load. Its environment says which queue and tenants it has."""

import json
import os

import dj_database_url
import django

from tests.support.manual import examples

SECRET_KEY = "only-for-the-tests"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "tests.workers.shop"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": dj_database_url.config()}
INSTALLED_APPS = ["django.contrib.contenttypes", "django_idempotency", "tests.workers"]

DATABASES["default"] |= json.loads(os.environ.get("DATABASE_SETTINGS", "{}"))
if other := os.environ.get("OTHER_DATABASE_URL"):
    DATABASES["other"] = dj_database_url.parse(other)
    IDEMPOTENCY_DATABASES = ["other", "default"]

if "SENTRY_DSN" in os.environ:
    exec(next(code for code in examples("docs/runbook.md") if "sentry_sdk" in code))

if queue := os.environ.get("QUEUE"):
    IDEMPOTENCY_QUEUE = f"django_idempotency.queues.{queue}"

# With a result back end, since sending a task may then wait for that too.
CELERY_BROKER_URL = os.environ.get("CELERY_BROKER_URL")
if CELERY_BROKER_URL:
    CELERY_RESULT_BACKEND = CELERY_BROKER_URL.partition(";")[0]
    from . import celery_app  # noqa: F401

if queue == "django_tasks":
    INSTALLED_APPS += ["django_tasks_db", *(["django_tasks"] if django.VERSION < (6, 0) else [])]
    TASKS = {
        "default": {"BACKEND": "django_tasks_db.DatabaseBackend", "QUEUES": ["default", "hooks"]}
    }

if lists := os.environ.get("APP_IS_IN"):
    SHARED_APPS = ["django_tenants", "tests.tenants", "django.contrib.contenttypes"]
    TENANT_APPS = ["django.contrib.contenttypes"]
    for name in lists.split():
        globals()[name].append("django_idempotency")
    INSTALLED_APPS += ["django_tenants", "tests.tenants"]
    DATABASES["default"]["ENGINE"] = "django_tenants.postgresql_backend"
    DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
    TENANT_MODEL, TENANT_DOMAIN_MODEL = "tenants.Tenant", "tenants.Domain"
    IDEMPOTENCY_SCOPE = "tests.workers.shop.everyone"
