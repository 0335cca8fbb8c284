"""The manual's recipe for tenants in schemas, with django-tenants itself."""

import json
import subprocess
import sys

import pytest
from django.db import connection

from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def empty_database(postgresql):
    name = "test_idempotency_tenants"
    with connection.cursor() as cursor:
        cursor.execute(f"CREATE DATABASE {name}")
    yield name
    with connection.cursor() as cursor:
        cursor.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.mark.parametrize("key_table_in", ["TENANT_APPS", "SHARED_APPS", "SHARED_APPS TENANT_APPS"])
def test_two_tenants_send_one_key_at_once(empty_database, key_table_in):
    command = [sys.executable, "-m", "tests.tenants", empty_database, key_table_in]
    report = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=120))
    built_in, recipe = report["built in"], report["recipe"]

    assert built_in["checks"] == ["django_idempotency.E028"]
    is_one_table = key_table_in == "SHARED_APPS"
    assert built_in["receipt"][1].get("code") == (
        "idempotency_in_progress" if is_one_table else None
    )

    assert recipe["checks"] == []
    for mode in ("receipt", "reservation"):
        a, b, *retries = recipe[mode]
        assert [(each["status"], each["schema"], each["entries"]) for each in (a, b)] == [
            (201, "a", 1),
            (201, "b", 1),
        ]
        assert a["downstream"] != b["downstream"]
        assert retries == [{**a, "replay": True}, {**b, "replay": True}]

    a, b = report["one key"]
    assert (a["status"], b["status"], b["replay"]) == (201, 409 if is_one_table else 201, False)
    for a, b, again in report["functions"]:
        assert (a[0], again) == ("a", a)
        if is_one_table:
            assert ("tenant in the key" in b[0], b[1]) == (True, None)
        else:
            assert (b[0], b[1] == a[1]) == ("b", False)
    assert report["old key"]["replay"]
    assert report["switching"] == [[[201, False], [201, True], "b"]] * 2
    assert report["erasure"] == [410, 201]

    schemas = {"SHARED_APPS": ["public"], "TENANT_APPS": ["a", "b"]}
    indexes = report["indexes"]
    assert set(indexes) == {name for apps in key_table_in.split() for name in schemas[apps]}
    assert len(set(map(tuple, indexes.values()))) == 1
