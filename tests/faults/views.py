"""A transfer through each adapter other than DRF.

No body names its caller, so only the scope tells apart two callers who send the same key.
"""

from datetime import timedelta

from asgiref.sync import sync_to_async
from django import forms
from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.contrib.auth.mixins import LoginRequiredMixin
from django.core.management import call_command
from django.db import connection, transaction
from django.http import HttpResponseRedirect, JsonResponse
from django.views.generic import FormView
from ninja import Form, NinjaAPI
from ninja.security import django_auth

from django_idempotency import current, exceptions, idempotency_exempt, idempotent, once, presets
from django_idempotency.models import Reservation
from django_idempotency.testing import advance

from .client import accounts_of
from .housekeeper import settle_mails

_ADD = "UPDATE ledger_account SET balance = balance + %s WHERE id = %s"
_RECORD = """
INSERT INTO ledger_transfer (source_id, target_id, amount, reference, command_id)
VALUES (%s, %s, %s, %s, %s) RETURNING id
"""

api = NinjaAPI(auth=django_auth)


def protected(policy, **options):
    if settings.PLANTED == "unprotected" and policy.mode != "resumable":  # Steps need it.
        return idempotency_exempt
    if settings.PLANTED == "shared-scope":
        options["scope"] = lambda request: "everyone"
    return idempotent(policy, abandon_after=settings.ABANDON_AFTER, **options)


def move(user, command_id, target, amount, reference):
    """A transfer in plain SQL, at a fraction of the ORM's cost. Only a receipt makes it atomic."""
    source, target, amount = accounts_of(user.pk)[0], int(target), int(amount)
    with connection.cursor() as cursor:
        for account, change in sorted([(source, -amount), (target, amount)]):
            cursor.execute(_ADD, [change, account])
        cursor.execute(_RECORD, [source, target, amount, reference, command_id])
        return {"id": cursor.fetchone()[0], "reference": reference}


def transfer(request, **details):
    return move(request.user, request.idempotency.command_id, **details)


@login_required
@protected(presets.RECEIPT)
def django_view(request):
    return JsonResponse(transfer(request, **request.POST.dict()), status=201)


@login_required
@protected(presets.RECEIPT)
async def async_view(request):
    return JsonResponse(await sync_to_async(transfer)(request, **request.POST.dict()), status=201)


@api.post("/", response={201: dict})
@protected(presets.RECEIPT)
def ninja_operation(request, target: Form[int], amount: Form[int], reference: Form[str]):
    return transfer(request, target=target, amount=amount, reference=reference)


class TransferForm(forms.Form):
    target = forms.IntegerField()
    amount = forms.IntegerField()
    reference = forms.CharField()


@protected(presets.FORM)
class TransferPage(LoginRequiredMixin, FormView):
    form_class = TransferForm

    def form_valid(self, form):
        return HttpResponseRedirect(f"/sent/{transfer(self.request, **form.cleaned_data)['id']}")


@once("transfer", key=lambda user, reference, **_: (user.pk, reference), mode="receipt")
def transfer_task(user, reference, target, amount):
    return move(user, current().command_id, target, amount, reference)


@login_required
def deliver_task(request):
    """Unprotected: it stands for a queue that pushes a message until it is acknowledged."""
    try:
        return JsonResponse(transfer_task(request.user, **request.POST.dict()), status=201)
    except exceptions.Retryable as refusal:
        return JsonResponse({"code": refusal.code}, status=503)


@transaction.non_atomic_requests
def work_for_an_hour(request):
    """The worker, in a process that gunicorn replaces at the price of a fork."""
    call_command("idempotency_worker", once=True)
    for _half in range(2):  # A whole hour without a worker would be past `resume_within`.
        advance(timedelta(minutes=31))
        call_command("idempotency_worker", once=True)
    return JsonResponse({})


@transaction.non_atomic_requests
def person(request):
    """Settles the mails, and says what was waiting for anyone."""
    waiting = [record.view_name for record in Reservation.objects.indeterminate()]
    settle_mails()
    return JsonResponse({"waiting": waiting})
