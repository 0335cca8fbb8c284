"""The web process's entry points, which it imports before Django is set up."""

import os
import pkgutil

import django
from django.db import connections


def set_up(environment):
    os.environ.update(environment)
    django.setup()


def call(name, args, kwargs):
    try:
        return pkgutil.resolve_name(f"tests.workers.{name}")(*args, **kwargs)
    finally:
        connections.close_all()
