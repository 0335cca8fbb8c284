"""Works out a request's digest from its key and its scope."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.core.exceptions import ImproperlyConfigured

from .. import _ids, _settings
from .._ids import TODAY, DigestRules
from .headers import header, one_value
from .refusals import KeyInvalid

if TYPE_CHECKING:
    from .policy import Policy


@dataclass
class Reading:
    """What our scopes know of the request besides itself, even if a project's scope calls them."""

    key: str | None = None
    digest_rules: DigestRules = TODAY
    # Under ninja, an operation's `auth` alone says who is calling.
    auth_names_caller: bool = False
    # A scope sets this if the caller is an anonymous visitor.
    is_guest: bool = False


_reading: ContextVar[Reading] = ContextVar("reading")


def current_reading() -> Reading:
    """An empty one if the project calls a scope for a purpose of its own."""
    return _reading.get(None) or Reading()


class Reader:
    def __init__(
        self,
        request: Any,
        policy: Policy,
        key_in: Callable[[DigestRules], str | None],
        *,
        auth_names_caller: bool,
    ) -> None:
        """`key_in` gives the request's valid key, or None, or raises `KeyInvalid`."""
        self._request = request
        self._policy = policy
        self._key_in = key_in
        self._auth_names_caller = auth_names_caller
        # The first that any rules have found.
        self.key: str | None = None
        self.is_guest = False

    def digest(self, digest_rules: DigestRules = TODAY) -> str | None:
        """None if the request has no key. Raises `KeyInvalid`."""
        key = self._key_in(digest_rules)
        if key is None:
            return None
        self.key = self.key or key
        reading = Reading(key, digest_rules, self._auth_names_caller)
        token = _reading.set(reading)
        try:
            scope = self._scope(digest_rules)
        finally:
            _reading.reset(token)
        self.is_guest = self.is_guest or reading.is_guest
        return _ids.digest(scope, key)

    def digest_if_valid(self, digest_rules: DigestRules) -> str | None:
        try:
            return self.digest(digest_rules)
        except KeyInvalid:
            return None

    def _scope(self, digest_rules: DigestRules) -> str:
        scope = evaluate(self._policy.scope or _settings.scope(), self._request)
        account_header = self._policy.dialect._account
        if not (account_header and digest_rules.includes_account):
            return scope
        account = (header(self._request, account_header) or "").strip()
        if not account:
            return scope
        return json.dumps(["account", scope, one_value(account_header, account, digest_rules)])


def evaluate(scope: Callable[[Any], object], request: Any) -> str:
    value = scope(request)
    if isinstance(value, bool) or not isinstance(value, str | int | UUID) or value == "":
        raise ImproperlyConfigured(
            f"The idempotency scope {scope!r} gave an empty or unusable {type(value).__name__}. "
            "It must give a string that says whose key this is."
        )
    return str(value)
