import pytest

from .ledger import Ledger


@pytest.fixture(autouse=True)
def real_transactions():
    """These tests have their own PostgreSQL, and no use for Django's test databases."""


@pytest.fixture
def ledger(program):
    program("initdb")
    with Ledger() as ledger:
        yield ledger.open()
