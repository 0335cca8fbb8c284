import os

import dj_database_url

from example_project.settings import *  # noqa: F403
from example_project.settings import INSTALLED_APPS

ROOT_URLCONF = "benchmarks.views"
MIDDLEWARE = []
INSTALLED_APPS = [*INSTALLED_APPS, "tests.app"]
_MAX_AGE = 0 if "BENCHMARK_RECONNECTS" in os.environ else None
DATABASES = {"default": dj_database_url.config(conn_max_age=_MAX_AGE)}
IDEMPOTENCY = {
    "BACKEND": "drf_idempotency.backends.redis.RedisBackend",
    "BACKEND_OPTIONS": {"url": os.environ["REDIS_URL"]},
}
# A refusal or an interruption is no news here.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "loggers": {
        "django": {"level": 50},
        "django_idempotency": {"level": 40},
    },
}
