"""Describes on an attempt the operation that a request names."""

import re
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.encoding import escape_uri_path

from .. import _ids, _settings, scopes
from .._engine.attempt import Attempt
from .._engine.backends import store_for
from .._engine.context import IdempotencyContext
from . import access, fingerprints, keys
from .adapter import Adapter
from .refusals import KeyInvalid

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


def attempt_of(request: Any, *, is_nested: bool) -> Attempt:
    """The views that one request passes through share its attempt."""
    # A test may give one unrouted request to a view twice. That is a retry.
    may_share = is_nested or request.resolver_match
    if not (may_share and hasattr(request, "idempotency")):
        given = keys.header(request, _settings.request_id_header())
        request_id = given if given and _REQUEST_ID.fullmatch(given) else _ids.new_id()
        request.idempotency = IdempotencyContext(Attempt(request_id=request_id))
    return request.idempotency._attempt


def identify(adapter: Adapter, attempt: Attempt) -> bool:
    """False if the request has no key. Raises the attempt's refusal if its key is unusable."""
    if attempt.digest or attempt.former_digests:
        raise ImproperlyConfigured(
            f"{adapter.view_name} is the second idempotent call of one request, but a key covers "
            "one call. Decorate the method that calls them, or its class."
        )
    try:
        return _identify(adapter, attempt)
    except fingerprints.UnusableBody as error:
        raise adapter.as_bad_request(error) from None
    except KeyInvalid as refusal:
        attempt.refusal = refusal
        raise


def _identify(adapter: Adapter, attempt: Attempt) -> bool:
    request, policy = adapter.request, adapter.required_policy
    attempt.rules, attempt.view_name = policy, adapter.view_name
    reading = keys.Reading(adapter.auth_names_caller)
    if adapter.entry and adapter.entry.by_route:
        reading.before_use = adapter.require_user
    key_from = policy.key_from and adapter.key_from
    digest, *former = reading.digests(
        request, policy, partial(keys.read_key, request, policy, key_from)
    )
    adapter.is_guest = reading.is_guest
    attempt.key, fault = reading.key and reading.key[: _ids.MAX_KEY_LENGTH], reading.refusal
    if not (digest or former or fault):
        return False
    if digest or former:
        only = policy.using is None and _settings.only_database()
        attempt.alias = only or _settings.database(policy.using, request)
    if fault and not _is_stored(attempt, former):
        raise fault
    fingerprinter, custom = adapter.fingerprinter(), policy.fingerprint
    attempt.fingerprint = fingerprinter.fingerprint(
        custom and partial(custom, request), adapter.secret_names()
    )
    if fingerprinter.is_unreadable:  # Refused, unless an earlier release let it through.
        digest, former = "", [digest, *former]
        if not _is_stored(attempt, former):
            raise fingerprints.nested_too_deeply()
    user, credential = adapter.caller()
    attempt.digest, attempt.former_digests = digest, former
    attempt.actor, attempt.caller_id = scopes._actor(user, credential), scopes._caller_id(user)
    attempt.method, attempt.path = request.method, escape_uri_path(request.path)
    attempt.authorise = partial(access.authorise, adapter, attempt.alias)
    attempt.as_failure = adapter.as_failure
    return True


def _is_stored(attempt: Attempt, digests: list[str]) -> bool:
    with attempt.unavailable_if_transient():
        return bool(digests) and store_for(attempt).has_any(digests)
