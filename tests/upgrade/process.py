"""A release's process: it runs the calls that arrive on a pipe."""

import sys
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name

import django
from django.conf import settings

# Not the example's settings, which may name things that a release lacks.
SETTINGS = {
    "SECRET_KEY": "not-the-one-that-todays-code-has",
    "ALLOWED_HOSTS": ["*"],
    "TIME_ZONE": "UTC",
    "ROOT_URLCONF": "tests.upgrade.project",
    "MIDDLEWARE": ["django.middleware.csrf.CsrfViewMiddleware"],
    "TEMPLATES": [{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
    "LOGGING": {"version": 1, "root": {"level": "CRITICAL"}, "disable_existing_loggers": True},
    "INSTALLED_APPS": [
        "django.contrib.auth",
        "django.contrib.contenttypes",
        "rest_framework",
        "rest_framework.authtoken",
        "django_idempotency",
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
    while True:
        name, arguments = pipe.recv()
        pipe.send(resolve_name(name)(*arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
