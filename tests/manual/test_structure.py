"""The manual's maps are true: its index, and the paths on the architecture page."""

import re

import pytest

from tests.support.manual import PAGES
from tests.support.servers import ROOT

pytestmark = pytest.mark.any_database

PACKAGE = ROOT / "django_idempotency"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_index_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "docs/README.md").read_text(), re.M)
    assert sorted(listed) == sorted(page.name for page in PAGES if page.name != "README.md")


def test_the_architectures_paths_exist():
    paths = set(re.findall(r"[\w/]+(?:\.py\b|/(?=[`\s]))", ARCHITECTURE))
    assert {"_core/", "_core/engine.py", "models.py", "tests/"} <= paths
    assert {
        path for path in paths if not ((PACKAGE / path).exists() or (ROOT / path).exists())
    } == set()


def test_each_private_part_is_still_used_where_the_architecture_says():
    section = ARCHITECTURE.partition("private parts\n")[2]
    rows = re.findall(r"^\| `(.*?)` \| (.*?) \|", section, re.M)
    assert rows
    for path, parts in rows:
        files = PACKAGE.glob(path + "*.py" if path.endswith("/") else path)
        source = "".join(file.read_text() for file in files)
        assert [name for name in re.findall("`(.*?)`", parts) if name not in source] == [], path
