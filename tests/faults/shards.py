"""Entries live on the shard that the request names, and are read from its replica."""

from contextvars import ContextVar

current = ContextVar("shard", default="default")


class Router:
    def db_for_write(self, model, **hints):
        return current.get() if model._meta.app_label == "app" else "default"

    def db_for_read(self, model, **hints):
        sharded = model._meta.app_label in ("app", "django_idempotency")
        return f"{current.get()}_replica" if sharded else "default"
