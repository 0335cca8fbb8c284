import json
import os

from example_project.settings import *  # noqa: F403
from example_project.settings import REST_FRAMEWORK

ROOT_URLCONF = "tests.soak.project.urls"
DATABASES = json.loads(os.environ["FAULT_DATABASES"])
MIDDLEWARE = [
    "django.middleware.common.CommonMiddleware",  # Its Content-Length shows a cut response.
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
AUTHENTICATION_BACKENDS = ["tests.soak.project.callers.Sessions"]
REST_FRAMEWORK["DEFAULT_AUTHENTICATION_CLASSES"] = ["tests.soak.project.callers.Tokens"]
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
SILENCED_SYSTEM_CHECKS = ["admin.E409"]
IDEMPOTENCY_RECONCILER = "tests.faults.housekeeper.reconcile"
IDEMPOTENCY_ENCRYPTION_KEYS = os.environ["SOAK_KEYS"].split()
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler", "level": "ERROR"}},
    "root": {"handlers": ["stderr"]},
}
