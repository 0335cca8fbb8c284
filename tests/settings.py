"""The example's settings, plus the packages and the extra databases that the tests need."""

import atexit
import copy
import os
import shutil
import tempfile

if "EXAMPLE_DATA_DIR" not in os.environ:
    os.environ["EXAMPLE_DATA_DIR"] = tempfile.mkdtemp(prefix="idempotency-tests-")
    atexit.register(shutil.rmtree, os.environ["EXAMPLE_DATA_DIR"], ignore_errors=True)

from example_project import settings as example
from example_project.settings import *  # noqa: F403

# Older versions of django-ninja refuse a second API with one namespace, even in another test.
os.environ["NINJA_SKIP_REGISTRY"] = "1"

SECRET_KEY = "only-for-the-tests-and-long-enough-for-hs256"
ROOT_URLCONF = "tests.urls"
INSTALLED_APPS = [
    *example.INSTALLED_APPS,
    "knox",
    "oauth2_provider",
    "rest_framework_api_key",
    "tests.app",
]
# Their tables are made straight from their models, which saves each run seconds.
MIGRATION_MODULES = dict.fromkeys(
    [
        *("admin", "auth", "contenttypes", "sessions"),
        *("authtoken", "knox", "oauth2_provider", "rest_framework_api_key"),
    ]
)
# Django would write out a report for each 500, to mail to nobody.
LOGGING = {"version": 1, "disable_existing_loggers": False, "loggers": {"django": {"handlers": []}}}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]


def _database(alias):
    database = copy.deepcopy(example.DATABASES["default"])
    if database["ENGINE"].endswith("sqlite3"):
        # A file, so that threads and processes share it.
        name = str(example.DATA_DIR / f"test_{alias}.sqlite3")
        database["OPTIONS"]["init_command"] = (
            "PRAGMA synchronous = OFF; PRAGMA journal_mode = PERSIST"
        )
    else:
        name = f"test_idempotency_{alias}"
    database["TEST"] = {"NAME": name, "MIGRATE": alias == "default"}
    if os.environ.get("SERVING_TESTS"):
        database["NAME"] = name
    return database


# Nothing is ever copied to the replica: it lags for ever.
DATABASES = {alias: _database(alias) for alias in ("default", "other", "replica")}
