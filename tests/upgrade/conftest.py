"""`old` and `new` are one `Project` on one database, run by the release and by today's code.

Both call as `alice`. To put a view of today's behind one of the project's paths, `mount` it there.
"""

from contextlib import closing

import pytest
from django.core.management import call_command

from tests.support.servers import IN_CI

from . import history, release
from .project import VIEWS, Project


@pytest.fixture(scope="package")
def release_process(django_db_setup, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    try:
        history.extract(folder)
    except history.NoHistory as missing:
        (pytest.fail if IN_CI else pytest.skip)(str(missing))
    with closing(release.ReleaseProcess(folder)) as process:
        yield process


@pytest.fixture
def new(mount, alice):
    for route, view in VIEWS.items():
        mount(view, route)
    return Project(alice.token.key)


@pytest.fixture
def old(release_process, new):
    return release.InRelease(release_process, new)


@pytest.fixture(params=["old_first", "new_first"])
def both(request, old, new):
    return (old, new) if request.param == "old_first" else (new, old)


@pytest.fixture
def migrate(old):
    """The test starts on tables that the release has made, and calls this to upgrade them."""

    def migrate(*target):
        call_command("migrate", "django_idempotency", *target, verbosity=0)

    try:
        migrate("zero")
        old.manage("migrate", "django_idempotency")
        yield migrate
    finally:
        migrate()
