import pytest
from django.http import HttpResponse

from django_idempotency.models import Record
from tests.support.api import KEY, let_time_pass
from tests.support.concurrency import killed_in_handler
from tests.support.console import EVERYTHING, staff


@pytest.fixture
def operator():
    return staff("olga", *EVERYTHING)


@pytest.fixture
def one_of_each(make_stuck, serve, alice):
    def act(request):
        return HttpResponse('{"card":"body-secret","fee":1.10}', content_type="application/json")

    serve(act)
    alice.post(key="expired")
    let_time_pass(days=2)
    killed_in_handler(serve(), lambda: alice.post(key="abandoned"))
    let_time_pass(hours=1)
    make_stuck("indeterminate", headers={"X-Request-Id": "req-77"})
    killed_in_handler(serve(), lambda: alice.post(key="running"))
    serve(act)
    alice.post(key="completed")
    serve(act, mode="receipt")
    alice.post(key="hook_failed")
    alice.post(key=KEY)
    Record.objects.filter(key="hook_failed").update(state="hook_failed", failure="SMTPException")
    return {record.key: record for record in Record.objects.all()}
