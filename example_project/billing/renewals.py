"""A subscription is charged once a month. If its card is declined, its customer is reminded."""

from datetime import date, timedelta

from django.core.mail import send_mail

from django_idempotency import current, exceptions, once

from . import providers
from .models import Invoice, Subscription
from .webhooks import Event, notify

REMINDER_DAYS = (1, 3, 7)


@once(
    "subscription.renew",
    key=lambda subscription_id, month: (subscription_id, month),
    mode="resumable",
    resume_within=timedelta(hours=23),  # This provider keeps a key for a day.
)
def renew(subscription_id: int, month: date) -> None:
    step = current().step
    invoice_id = step("invoice", open_invoice, subscription_id, month, mode="receipt")
    invoice = Invoice.objects.get(pk=invoice_id)
    card = invoice.subscription.card
    charge = step("charge", charge_card, invoice_id, invoice.amount, card, mode="resumable")
    if charge:
        step("paid", record_payment, invoice_id, charge, mode="receipt")
    else:
        step("declined", queue_reminders, invoice_id, mode="receipt")


def open_invoice(subscription_id: int, month: date) -> int:
    subscription = Subscription.objects.get(pk=subscription_id)
    return subscription.invoice_set.create(month=month, amount=subscription.amount).pk


def charge_card(invoice_id: int, amount: int, card: str) -> str | None:
    key = current().downstream_key()
    try:
        return providers.charge(key=key, invoice=invoice_id, amount=amount, card=card)
    except providers.TooManyRequests as error:
        raise exceptions.RetryAfter(timedelta(seconds=error.retry_after)) from error


def queue_reminders(invoice_id: int) -> None:
    for days in REMINDER_DAYS:
        remind.after(timedelta(days=days), invoice_id, days)
    _tell_merchant("invoice.declined", invoice_id)


@once("invoice.record_payment", key=lambda invoice_id, charge: invoice_id, mode="receipt")
def record_payment(invoice_id: int, charge: str) -> None:
    """Call it also when the customer pays in another way."""
    Invoice.objects.filter(pk=invoice_id).update(charge=charge)
    for days in REMINDER_DAYS:
        remind.cancel(invoice_id, days)
    _tell_merchant("invoice.paid", invoice_id)


@once(
    "invoice.remind",
    key=lambda invoice_id, days: (invoice_id, days),
    mode="resumable",
    resume_within=None,  # A second copy of a reminder does no harm.
)
def remind(invoice_id: int, days: int) -> None:
    invoice = Invoice.objects.get(pk=invoice_id)
    if not invoice.charge:  # A reminder that had already begun could not be cancelled.
        subject = f"Invoice {invoice_id} is {days} day(s) late"
        send_mail(subject, "Please update your card.", None, [invoice.subscription.email])


def _tell_merchant(kind: str, invoice_id: int) -> None:
    merchant = Invoice.objects.get(pk=invoice_id).subscription.merchant
    if merchant.webhook_url:
        notify.later(Event(f"{kind}.{invoice_id}", merchant.pk, kind, invoice_id))
