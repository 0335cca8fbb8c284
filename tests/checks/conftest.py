import pytest

from tests import urls


@pytest.fixture(autouse=True)
def only_mounted_views(mount):
    """Checking the example's routes again in each test would take most of its time."""
    urls.urlpatterns.clear()
