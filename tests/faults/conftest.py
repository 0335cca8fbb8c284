import pytest

from .ledger import Ledger


@pytest.fixture(autouse=True)
def real_transactions():
    """These tests have their own PostgreSQL, and no use for Django's test databases."""


@pytest.fixture(scope="session")
def new_database(program):
    program("initdb")
    with Ledger() as ledger:
        yield ledger.open().postgres


@pytest.fixture
def ledger(new_database):
    with Ledger() as ledger:
        yield ledger.open(copy_of=new_database)
