from datetime import timedelta

from django_idempotency import idempotency_exempt, idempotent

from . import PLANTED

# Short, so that nobody waits long for a killed worker, and a slow one is taken over alive.
ABANDON_AFTER = timedelta(seconds=1)


def protected(policy, **options):
    if PLANTED == "unprotected" and policy.mode != "resumable":  # Steps cannot run without.
        return idempotency_exempt
    if PLANTED == "shared-scope":
        options["scope"] = lambda request: "everyone"
    return idempotent(policy, abandon_after=ABANDON_AFTER, **options)


def variant(view, policy, **options):
    return protected(policy, **options)(type(view.__name__, (view,), {}))
