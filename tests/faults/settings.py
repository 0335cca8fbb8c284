"""The example's settings, with the database that a fault test describes in FAULT_DATABASES."""

import json
import os
from datetime import timedelta

from example_project.settings import *  # noqa: F403
from example_project.settings import INSTALLED_APPS

ROOT_URLCONF = "tests.faults.urls"
MIDDLEWARE = [
    "django.middleware.common.CommonMiddleware",  # Its Content-Length shows a cut response.
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
INSTALLED_APPS = [*INSTALLED_APPS, "tests.app"]
DATABASES = json.loads(os.environ["FAULT_DATABASES"])
IDEMPOTENCY_RECONCILER = "tests.faults.housekeeper.reconcile"
if os.environ["FAULT_ENCRYPTION_KEY"]:
    IDEMPOTENCY_ENCRYPTION_KEYS = [os.environ["FAULT_ENCRYPTION_KEY"]]
SILENCED_SYSTEM_CHECKS = ["admin.E409"]
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler", "level": "ERROR"}},
    "root": {"handlers": ["stderr"]},
}
# A killed worker should not hold a test up for five minutes.
ABANDON_AFTER = timedelta(seconds=float(os.environ["FAULT_ABANDON_AFTER"]))
# The fault that was planted, to see the audit fail.
PLANTED = os.environ["FAULT_PLANTED"]

if "east" in DATABASES:
    DATABASE_ROUTERS = ["tests.faults.shards.Router"]
    IDEMPOTENCY_DATABASES = ["default", "east", "west"]
