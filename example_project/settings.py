"""Settings for a demonstration on your own machine. They are not fit for a deployment."""

import os
from pathlib import Path

import dj_database_url
import django

DATA_DIR = Path(os.environ.get("EXAMPLE_DATA_DIR", Path(__file__).parent))

SECRET_KEY = "only-for-the-example"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "example_project.urls"
STATIC_URL = "static/"
TIME_ZONE = "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "rest_framework",
    "rest_framework.authtoken",
    "drf_spectacular",
    "django_idempotency",
    "example_project.ledger",
    "example_project.billing",
    "example_project.demo",
]

# For the admin. django_idempotency needs no middleware.
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

# With these options, writers queue for SQLite's one lock instead of failing at once.
SQLITE = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": DATA_DIR / "ledger.sqlite3",
    "OPTIONS": {"transaction_mode": "IMMEDIATE", "timeout": 20},
}
DATABASES = {"default": dj_database_url.config() if os.environ.get("DATABASE_URL") else SQLITE}

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.TokenAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_SCHEMA_CLASS": "django_idempotency.openapi.AutoSchema",
}
SPECTACULAR_SETTINGS = {"TITLE": "Example ledger", "VERSION": "1"}

IDEMPOTENCY_RECONCILER = "example_project.ledger.reconciler.reconcile"

PROVIDER_STORE = DATA_DIR / "provider.sqlite3"
WEBHOOK_SECRET = "only-for-the-example"

if django.VERSION >= (6, 1):
    MAILERS = {"default": {"BACKEND": "example_project.ledger.provider.MailBackend"}}
else:
    EMAIL_BACKEND = "example_project.ledger.provider.MailBackend"
