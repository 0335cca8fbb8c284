"""A project that only other processes load. Its environment says which queue and tenants it has."""

import os

import dj_database_url
import django

SECRET_KEY = "only-for-the-tests"
ALLOWED_HOSTS = ["testserver"]
ROOT_URLCONF = "tests.workers.shop"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": dj_database_url.config()}
INSTALLED_APPS = ["django.contrib.contenttypes", "django_idempotency", "tests.workers"]

if queue := os.environ.get("QUEUE"):
    IDEMPOTENCY_QUEUE = f"django_idempotency.queues.{queue}"

# With a result back end, since sending a task may then wait for that too.
CELERY_BROKER_URL = CELERY_RESULT_BACKEND = os.environ.get("CELERY_BROKER_URL")
if CELERY_BROKER_URL:
    from . import celery_app  # noqa: F401

if queue == "django_tasks":
    INSTALLED_APPS += ["django_tasks_db", *(["django_tasks"] if django.VERSION < (6, 0) else [])]
    TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}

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
