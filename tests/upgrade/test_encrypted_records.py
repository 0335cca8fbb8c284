"""The release, beside encryption and erased users."""

import pytest

from django_idempotency import reconciliation
from django_idempotency.models import Reconciliation, Record
from tests.app.models import Entry
from tests.support.api import KEY
from tests.support.encryption import OLD_KEY, reencrypt, stored


@pytest.fixture
def encrypted(settings):
    settings.IDEMPOTENCY_ENCRYPTION_KEYS = [OLD_KEY]


def test_the_release_refuses_an_encrypted_row_and_still_erases_it(encrypted, old, new, mode):
    path = f"/{mode}/"
    assert new.send(path, KEY).outcome == "ran"
    assert old.send(path, KEY).outcome == "conflict"
    old.erase(KEY)
    assert Record.objects.values_list("response_body", "response_headers").get() == (None, "")
    assert new.send(path, KEY).outcome == "response_gone"
    assert Entry.objects.count() == 1


def test_what_the_release_stored_can_be_encrypted(encrypted, old, new, mode):
    first = old.send(f"/{mode}/", KEY)
    assert "payee" in stored()
    reencrypt()
    assert "payee" not in stored()
    retry = new.send(f"/{mode}/", KEY)
    assert (retry.outcome, retry.body) == ("replayed", first.body)


def test_the_releases_reconciler_still_derives_downstream_keys(encrypted, old, new):
    new.send("/reservation/", KEY, headers={"X-Ending": "exception"})
    reencrypt()
    derived = old.evaluate("Reservation.objects.get().downstream_key('provider')")
    assert derived == Record.objects.get().notes["provider_key"]


def test_the_releases_rows_are_erased_by_name_and_stay_used(old, new, alice, mode):
    old.send(f"/{mode}/", KEY)
    assert reconciliation.erase_user(alice.user, note="Asked.").erased == 0
    assert reconciliation.erase_user(alice.user, note="Asked.", names=["alice"]).erased == 1
    outcomes = [side.send(f"/{mode}/", KEY).outcome for side in (old, new)]
    assert (outcomes, Entry.objects.count()) == (["conflict", "response_gone"], 1)


def test_the_releases_entry_about_a_newer_record_is_erased_with_it(old, new, alice):
    new.send("/reservation/", KEY, headers={"X-Ending": "exception"})
    old.complete(KEY)
    assert Reconciliation.objects.get().actor == "alice"
    reconciliation.erase_user(alice.user, note="Asked.")
    assert "alice" not in stored()
