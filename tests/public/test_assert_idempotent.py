import pytest
from django.core import mail
from django.db import connections, transaction
from django.test import TestCase, TransactionTestCase, override_settings
from django.urls import path
from rest_framework.response import Response

from django_idempotency import idempotent, presets
from django_idempotency.models import Reservation
from django_idempotency.testing import assert_idempotent
from tests.app.models import Entry
from tests.support.api import Caller, Entries, create, write_then


def send_email(request=None):
    return Response(mail.send_mail("Paid", "", None, ["ana@example.com"]))


def emails():
    return len(mail.outbox)


@pytest.fixture
def send(alice):
    return lambda key: alice.post(key=key)


def test_a_sound_view_passes(mode, atomic_requests, serve, send):
    handler = serve()
    assert_idempotent(send, Entry.objects.count)
    assert handler.runs > 3


def test_an_email_is_safe_behind_a_reservation_and_no_clean_up_ran(serve, send):
    serve(write_then(send_email))
    assert_idempotent(send, emails)
    assert Reservation.objects.abandoned().exists()
    assert not Reservation.objects.failed().exists()


def test_it_catches_an_unprotected_view(mount, send):
    mount(Entries)
    with pytest.raises(AssertionError, match=r"2 effect.*put @idempotent on the view"):
        assert_idempotent(send, Entry.objects.count)


def test_it_catches_an_email_inside_a_receipt(atomic_requests, serve, send):
    serve(send_email, presets.RECEIPT)
    with pytest.raises(AssertionError, match=r"crash before `.*2 effect.*later\(\)"):
        assert_idempotent(send, emails)


def test_it_catches_a_write_to_a_second_database(serve, send):
    serve(lambda request: Response(Entry.objects.using("other").create().pk), presets.RECEIPT)
    with pytest.raises(
        AssertionError, match=r"crash after `INSERT.*writes to the database 'other'"
    ):
        assert_idempotent(send, Entry.objects.using("other").count)


def test_it_crashes_after_a_write_that_begins_with_a_cte(postgresql, serve, send):
    def add_elsewhere(request):
        with connections["other"].cursor() as cursor:
            cursor.execute(
                "WITH one AS (SELECT 1 AS amount) "
                "INSERT INTO app_entry (amount, owner, archived) SELECT amount, '', false FROM one"
            )
        return Response()

    serve(add_elsewhere, presets.RECEIPT)
    with pytest.raises(AssertionError, match=r"crash after `WITH.*the database 'other'"):
        assert_idempotent(send, Entry.objects.using("other").count)


def test_it_catches_an_effect_lost_with_a_commit_hook(serve, send):
    serve(lambda request: Response(transaction.on_commit(send_email)), presets.RECEIPT)
    with pytest.raises(AssertionError, match=r"crash after COMMIT.*0 effect.*on_commit"):
        assert_idempotent(send, emails)


def test_it_catches_a_request_that_differs_between_attempts(serve, alice):
    serve()
    with pytest.raises(AssertionError, match="The retry got 409"):
        assert_idempotent(
            lambda key: alice.post(Entry.objects.count(), key=key), Entry.objects.count
        )


def test_it_catches_a_count_that_cannot_fail(serve, send):
    serve(create)
    with pytest.raises(AssertionError, match="got 201 and had 0 effect"):
        assert_idempotent(send, lambda: 0)


@idempotent(presets.RECEIPT)
class OpenEntries(Entries):
    permission_classes = ()


urlpatterns = [path("x/", OpenEntries.as_view({"post": "create"}))]


@override_settings(ROOT_URLCONF=__name__)
class WithUnittest(TransactionTestCase):
    def test_it_works_in_a_transaction_test_case(self):
        assert_idempotent(lambda key: Caller().post(key=key), Entry.objects.count)
        self.assertGreater(Entry.objects.count(), 3)


class InsideATestTransaction(TestCase):
    def test_it_says_so(self):
        with self.assertRaisesMessage(AssertionError, "TransactionTestCase"):
            assert_idempotent(lambda key: Caller().post(key=key), Entry.objects.count)
