"""The example's settings, with the database that a fault test describes in FAULT_DATABASES."""

import json
import os

from example_project.settings import *  # noqa: F403
from example_project.settings import INSTALLED_APPS

ROOT_URLCONF = "tests.faults.urls"
MIDDLEWARE = []
INSTALLED_APPS = [*INSTALLED_APPS, "tests.app"]
DATABASES = json.loads(os.environ["FAULT_DATABASES"])
IDEMPOTENCY_RECONCILER = "tests.faults.housekeeper.reconcile"
SILENCED_SYSTEM_CHECKS = ["admin.E408", "admin.E409", "admin.E410"]

if "east" in DATABASES:
    DATABASE_ROUTERS = ["tests.faults.shards.Router"]
    IDEMPOTENCY_DATABASES = ["default", "east", "west"]
