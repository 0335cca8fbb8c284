from tests.faults.settings import *  # noqa: F403
from tests.faults.settings import REST_FRAMEWORK

AUTHENTICATION_BACKENDS = ["tests.soak.callers.Sessions"]
REST_FRAMEWORK["DEFAULT_AUTHENTICATION_CLASSES"] = ["tests.soak.callers.Tokens"]
SESSION_ENGINE = "django.contrib.sessions.backends.cached_db"
