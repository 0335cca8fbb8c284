import pytest

from django_idempotency._engine import format_1

from . import cases, project, tables
from .releases import RELEASES


@pytest.fixture(scope="package", params=RELEASES, ids=lambda release: release.version)
def release(request):
    return request.param


def migrate_rows(release, chosen):
    with tables.left_by(release, chosen):
        pass
    rows = {model: list(model.objects.all()) for model in tables.raw_models().values()}
    for model in rows:
        model.objects.all().delete()
    return rows


def insert(migrated):
    for model, rows in migrated.items():
        model.objects.bulk_create(rows)
    format_1.forget_traces()  # After an upgrade, every process is new.


@pytest.fixture(scope="package")
def migrated_rows(release, django_db_setup, django_db_blocker):
    """Migrating takes long, so it happens once, and each test gets a copy of what it gave."""
    with django_db_blocker.unblock():
        return migrate_rows(release, cases.read(release))


@pytest.fixture(scope="package")
def migrated_queue(release, django_db_setup, django_db_blocker):
    with django_db_blocker.unblock():
        return migrate_rows(release, cases.read_queued(release))


@pytest.fixture
def alice(settings):
    """The caller of the project, whose views are being served."""
    settings.ROOT_URLCONF = project.__name__
    return project.create_alice()


@pytest.fixture
def all_stored(release, migrated_rows, alice):
    """The release's cases. Their rows are in the tables, as `migrate` left them."""
    insert(migrated_rows)
    return cases.read(release)


@pytest.fixture
def queued(release, migrated_queue, alice, settings):
    """The release's queued calls. One worker runs them all, so it has the encryption key."""
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [project.ENCRYPTION_KEY]
    insert(migrated_queue)
    return cases.read_queued(release)


@pytest.fixture
def stored(all_stored):
    """Without the stranded receipts, which only a migration can repair before 2.0."""
    stranded = [case.command_id for case in all_stored if case.state == "stranded"]
    tables.raw_models()["record"].objects.filter(command_id__in=stranded).delete()
    return [case for case in all_stored if case.state != "stranded"]
