"""Picks the store for an attempt."""

from django.db import connections

from .attempt import Attempt
from .format_1 import FormerStore
from .mysql import MySQLStore
from .postgres import PostgresStore
from .store import Store

_STORES: dict[str, type[Store]] = {"postgresql": PostgresStore, "mysql": MySQLStore}


def store_for(attempt: Attempt) -> Store:
    if attempt.operation.is_of_format_1:
        return FormerStore(attempt)
    vendor = connections[attempt.operation.alias].vendor
    return _STORES.get(vendor, Store)(attempt)
