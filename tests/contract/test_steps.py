"""A resumable handler's steps."""

import pytest
from django.http import Http404
from rest_framework.response import Response

from django_idempotency import current
from tests.app.models import Entry
from tests.support.api import replayed

pytestmark = pytest.mark.parametrize("mode", ["resumable"])


@pytest.mark.seam
@pytest.mark.parametrize("error", ["failure", "Django's client error", "the framework's own"])
def test_a_retry_resumes_after_the_finished_step(adapter, serve, alice, error):
    errors = {"failure": KeyError(), "Django's client error": Http404()}

    def act(request):
        first = current().step("first", lambda: Entry.objects.create().pk, mode="receipt")
        if handler.runs == 1:
            raise errors.get(error, adapter.bad_request("no"))
        second = current().step("second", lambda: Entry.objects.create().pk, mode="reservation")
        return Response([first, second], status=201)

    handler = serve(act)
    assert (alice.post().status_code, Entry.objects.count()) == (500, 1)
    assert alice.post().json() == list(Entry.objects.order_by("pk").values_list("pk", flat=True))
    assert (replayed(alice.post()), handler.runs) == (True, 2)
