"""Works out which operation a request names."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.utils.encoding import escape_uri_path

from .. import _callers, _ids, _settings
from .._engine import format_1, tenants
from .._engine.attempt import Attempt
from .._engine.context import IdempotencyContext
from .._engine.operation import Operation
from .._ids import DigestRules
from . import fingerprints, keys
from .access import ViewOrigin
from .adapter import Adapter
from .bodies import UnusableBody
from .headers import header
from .readings import Reader
from .refusals import KeyInvalid

_REQUEST_ID = re.compile(r"[A-Za-z0-9._:-]{1,128}")


def attempt_of(request: Any, *, is_nested: bool) -> Attempt:
    """The views that one request passes through share its attempt."""
    # A test may give one unrouted request to a view twice. That is a retry.
    may_share = is_nested or request.resolver_match
    if not (may_share and hasattr(request, "idempotency")):
        given = header(request, _settings.request_id_header())
        request_id = given if given and _REQUEST_ID.fullmatch(given) else _ids.new_id()
        request.idempotency = IdempotencyContext(Attempt(request_id))
    return request.idempotency._attempt


def identify(adapter: Adapter, attempt: Attempt) -> None:
    """Give the attempt its operation. Raises the attempt's refusal if the key is unusable."""
    if attempt.operation.has_key:
        raise ImproperlyConfigured(
            f"{adapter.view_name} is the second idempotent call of one request, but a key covers "
            "one call. Decorate the method that calls them, or its class."
        )
    identification = _Identification(adapter, attempt)
    try:
        operation = identification.operation()
    except UnusableBody as error:
        attempt.identify(identification.without_record())
        raise adapter.as_bad_request(error) from None
    except Exception as error:
        # A refusal still names its view, and may echo the key.
        attempt.identify(identification.without_record())
        if isinstance(error, KeyInvalid):
            attempt.ending.refused(error)
        raise
    attempt.identify(operation, ViewOrigin(adapter, operation.alias))


class _Identification:
    def __init__(self, adapter: Adapter, attempt: Attempt) -> None:
        self._adapter = adapter
        self._attempt = attempt
        self._policy = adapter.required_policy
        self._reader = Reader(
            adapter.request, self._policy, self._key_in, auth_names_caller=adapter.auth_names_caller
        )
        # The project's `key_from` may consume the body, so it runs only once.
        self._key_from_result: str | KeyInvalid | None = None

    def operation(self) -> Operation:
        try:
            digest = self._reader.digest()
        except KeyInvalid:
            operation = self._old_operation_of_invalid_key()
            if operation is None:
                raise
            return operation
        if digest is None:
            return self._without_key()
        self._adapter.is_guest = self._reader.is_guest
        self._show_key_to_hooks()
        fingerprinter = self._adapter.fingerprinter()
        operation = self._with_digest(digest, fingerprinter)
        if not fingerprinter.is_unreadable:
            return format_1.as_stored(operation, self._reader.digest_if_valid)
        old_digest = format_1.stored_digest(operation.alias, self._reader.digest_if_valid)
        if old_digest is None:
            raise fingerprints.nested_too_deeply()
        return replace(operation, digest=old_digest, is_of_format_1=True)

    def without_record(self) -> Operation:
        return Operation(rules=self._policy, view_name=self._adapter.view_name, key=self._key())

    def _show_key_to_hooks(self) -> None:
        """A project's `using` and `fingerprint` may read `request.idempotency.key`."""
        if callable(self._policy.using) or self._policy.fingerprint:
            self._attempt.identify(self.without_record())

    def _without_key(self) -> Operation:
        alias = self._alias() if self._policy.mode == "receipt" else ""
        return Operation(rules=self._policy, view_name=self._adapter.view_name, alias=alias)

    def _old_operation_of_invalid_key(self) -> Operation | None:
        """An earlier version may have accepted this request, and then it must still replay."""
        # A project's `using` may fail for a request that every version has refused.
        using_may_raise = callable(self._policy.using)
        if using_may_raise and not format_1.former_digests(self._reader.digest_if_valid, None):
            return None
        self._show_key_to_hooks()
        old_digest = format_1.stored_digest(self._alias(), self._reader.digest_if_valid)
        if old_digest is None:
            return None
        operation = self._with_digest(old_digest, self._adapter.fingerprinter())
        return replace(operation, is_of_format_1=True)

    def _with_digest(self, digest: str, fingerprinter: fingerprints.Fingerprinter) -> Operation:
        adapter = self._adapter
        request = adapter.request
        alias = self._alias()
        custom = self._policy.fingerprint
        fingerprint = fingerprinter.fingerprint(
            partial(custom, request) if custom else None, adapter.secret_names()
        )
        user, credential = adapter.caller()
        return Operation(
            rules=self._policy,
            alias=alias,
            schema_name=tenants.schema_of(alias),
            digest=digest,
            fingerprint=fingerprint,
            key=self._key(),
            view_name=adapter.view_name,
            actor=_callers.actor(user, credential),
            caller_id=_callers.caller_id(user),
            method=request.method,
            path=escape_uri_path(request.path),
        )

    def _alias(self) -> str:
        if self._policy.using is None:
            only = _settings.only_database()
            if only:
                return only
        return _settings.database(self._policy.using, self._adapter.request)

    def _key(self) -> str | None:
        """A key of several parts may be longer than its column."""
        key = self._reader.key
        return key[: _ids.MAX_KEY_LENGTH] if key else None

    def _key_in(self, digest_rules: DigestRules) -> str | None:
        try:
            key = self._read_key(digest_rules)
        except KeyInvalid:
            self._adapter.require_user_if_by_route()
            raise
        if key is not None:
            self._adapter.require_user_if_by_route()
        return key

    def _read_key(self, digest_rules: DigestRules) -> str | None:
        adapter = self._adapter
        if self._policy.key_from is None:
            return keys.from_header(adapter.request, self._policy, digest_rules)
        if self._key_from_result is None:
            try:
                self._key_from_result = keys.from_hook(
                    adapter.request, self._policy, adapter.key_from
                )
            except KeyInvalid as refusal:
                self._key_from_result = refusal
        if isinstance(self._key_from_result, KeyInvalid):
            raise self._key_from_result
        return self._key_from_result
