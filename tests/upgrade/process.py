"""The release's process: it runs the calls that arrive on a pipe, until the pipe closes."""

import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import django
from django.conf import settings

# Not the example's settings, which may name things that the release lacks.
SETTINGS = {
    "SECRET_KEY": "not-the-one-that-todays-code-has",
    "ALLOWED_HOSTS": ["*"],
    "TIME_ZONE": "UTC",
    "ROOT_URLCONF": "tests.upgrade.project",
    "DEFAULT_AUTO_FIELD": "django.db.models.BigAutoField",
    "INSTALLED_APPS": [
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "rest_framework",
        "rest_framework.authtoken",
        "django_idempotency",
        "tests.app",
    ],
    "REST_FRAMEWORK": {
        "DEFAULT_AUTHENTICATION_CLASSES": ["rest_framework.authentication.TokenAuthentication"],
        "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.IsAuthenticated"],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    },
}


def main(folder, descriptor):
    pipe = Connection(int(descriptor))
    sys.path.insert(0, folder)
    settings.configure(DATABASES={"default": pipe.recv()}, **SETTINGS)
    django.setup()
    assert Path(sys.modules["django_idempotency"].__file__).is_relative_to(folder)
    with suppress(EOFError):
        while True:
            call = pipe.recv()
            try:
                pipe.send((call(), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))


if __name__ == "__main__":
    main(*sys.argv[1:])
