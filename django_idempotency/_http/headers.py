"""A request's headers. Servers join a repeated one with commas, which a value may hold too."""

import re

from django.http import HttpRequest
from django.utils.translation import gettext_noop

from .. import _ids
from .._ids import DigestRules
from .refusals import KeyInvalid

# A structured-field string and its parameters, which mean nothing to a key (RFC 8941).
_TEXT = r'(?:[^"\\]|\\["\\])*+'
_PARAMETER = rf'; *+[a-z*][a-z0-9_.*-]*+(?:=(?:"{_TEXT}"|[^\s",;]++))?'
_QUOTED = re.compile(rf'"({_TEXT})"(?:{_PARAMETER})*+')
_ITEM = re.compile(rf'{_QUOTED.pattern}|[^\s",]++')
_ITEMS = re.compile(rf"(?:{_ITEM.pattern})(?:[ \t]*+,[ \t]*+(?:{_ITEM.pattern}))*+")


def header(request: HttpRequest, name: str) -> str | None:
    """One request header, without the cost of building `request.headers`."""
    return request.META.get("HTTP_" + name.upper().replace("-", "_"))


def one_value(name: str, text: str, digest_rules: DigestRules, *, quoted: bool = False) -> str:
    """The value that a header's text holds, however often. Different values are refused."""
    values = [text]
    if "," in text and digest_rules.merges_repeated_headers:
        values = _distinct_values(text, quoted=quoted)
    if len(values) > 1:
        template = gettext_noop(
            "The %(header)s header was sent more than once, with different values. Send one."
        )
        raise KeyInvalid(template, header=name)
    return _unquoted(values[0]) if quoted else values[0]


def _distinct_values(text: str, *, quoted: bool) -> list[str]:
    if quoted and '"' in text and _ITEMS.fullmatch(text):
        items = [match[0] for match in _ITEM.finditer(text)]
        by_key = {_ids.normalised(_unquoted(item)): item for item in items}
        return list(by_key.values())
    pieces = text.split(",")
    trimmed = [piece.strip(" \t") for piece in pieces]
    filled = [piece for piece in trimmed if piece]
    if filled and all(map(_ids.is_uuid, filled)):
        by_key = {uuid.lower(): uuid for uuid in filled}
        return list(by_key.values())
    # A value with commas of its own repeats as a run of pieces.
    for run in range(1, len(pieces) // 2 + 1):
        if len(pieces) % run == 0 and trimmed[run:] == trimmed[:-run]:
            return [",".join(pieces[:run]).strip(" \t")]
    return [text]


def _unquoted(value: str) -> str:
    if not value.startswith('"'):
        return value
    match = _QUOTED.fullmatch(value)
    if not match:
        raise KeyInvalid(
            gettext_noop("The idempotency key opens with a quote but is not one quoted string.")
        )
    return re.sub(r"\\(.)", r"\1", match[1])
