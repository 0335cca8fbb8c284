"""Functions that a worker can find, whose bodies a test replaces."""

from datetime import timedelta

from django_idempotency import once
from django_idempotency.maintenance import run_due
from django_idempotency.models import QueuedCall
from django_idempotency.testing import advance
from tests.app.models import Entry


class Body:
    def reset(self):
        self.act, self.runs = write, []

    def __call__(self, /, *args, **kwargs):
        self.runs.append((args, kwargs))
        return self.act()


def write():
    return Entry.objects.create().pk


def raising(error):
    def act():
        raise error

    return act


body = Body()


def _any_arguments(key, *args, **kwargs):
    return body(key, *args, **kwargs)


def _function(name, mode, **options):
    return once(name, key=lambda key, *args, **kwargs: key, mode=mode, **options)(_any_arguments)


receipt = _function("receipt", "receipt")
reservation = _function("reservation", "reservation")
resumable = _function("resumable", "resumable", resume_within=timedelta(days=30))
BY_MODE = {"receipt": receipt, "reservation": reservation, "resumable": resumable}
brief_receipt = _function("brief receipt", "receipt", retention=timedelta(hours=2))
brief_reservation = _function("brief reservation", "reservation", retention=timedelta(hours=2))
impatient = _function("impatient", "receipt", give_up_after=timedelta(minutes=10))
charge = _function("charge", "resumable")
webhook = _function("webhook", "resumable", resume_within=None)
hook = _function("hook", "receipt", queue="hooks")
patient = _function("patient", "reservation", abandon_after=timedelta(days=1))
unlimited = _function("unlimited", "reservation", abandon_after=timedelta(days=1), time_limit=None)
ordered = _function("ordered", "receipt", serial_by=lambda key, line="m": line)
ordered_mail = _function("ordered mail", "reservation", serial_by=lambda key, line="m": line)
sharded = _function("sharded", "receipt", using=lambda key, *args: args[0])


@once("inner", key=lambda key, fails=False: key, mode="reservation", fingerprint=lambda *a: None)
def inner(key, fails=False):
    if fails:
        raise TimeoutError
    return write()


@once("two", key=lambda one, two=(): one, mode="receipt")
def two(one, two=()):
    return write()


def run_after(**duration):
    advance(timedelta(**duration))
    return run_due()


def the_call():
    return QueuedCall.objects.get()
