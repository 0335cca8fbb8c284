"""Picks the store for an attempt's database."""

from django.db import connections

from .attempt import Attempt
from .mysql import MySQLStore
from .postgres import PostgresStore
from .store import Store


def store_for(attempt: Attempt) -> Store:
    return _STORES.get(connections[attempt.alias].vendor, Store)(attempt)


_STORES: dict[str, type[Store]] = {"postgresql": PostgresStore, "mysql": MySQLStore}
