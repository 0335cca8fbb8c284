import pytest

from tests.support.servers import Postgres, Redis

from .project import Project


@pytest.fixture(scope="package")
def postgres(program):
    program("initdb")
    with Postgres() as server:
        yield server


@pytest.fixture(scope="package")
def redis(program):
    program("redis-server")
    with Redis() as server:
        yield server


@pytest.fixture(scope="package")
def new_project(postgres, tmp_path_factory):
    return lambda **environment: Project(
        postgres, tmp_path_factory.mktemp("mishaps"), **environment
    )


@pytest.fixture
def project(shared_project):
    return shared_project.reset()
