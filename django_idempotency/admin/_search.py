"""Finding rows from what an operator pasted.

Each way to match is a query of its own, so that each can stop early on its own index. One query
with OR would have to sort all the records of a busy caller. Where a way has no index, it is tried
only if no id matches, and on one stretch of time after another.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import unquote

from django.db.models import Case, Q, Value, When
from django.db.models.functions import Lower, Replace
from django.db.models.lookups import In
from django.utils.encoding import escape_uri_path

from ..models import UNRESOLVED, Reconciliation
from . import _display, _ordering, _pasted

# The rows of each mode that one search reads without an index.
STRETCH = 20_000


class Found(NamedTuple):
    rows: Any
    # Set if older rows were searched only for ids.
    back_to: datetime | None = None


def matching(rows: Any, term: str, limit: int) -> Found:
    """The matches of an id, the closest first, and then up to `limit` of the newest others."""
    texts = _pasted.readings(term)
    found, back_to = _by_id(rows, texts, limit), None
    if not found:
        back_to = _end_of_stretch(rows)
        recent = rows.filter(created_at__gte=back_to) if back_to else rows
        found = _newest(_ordering.by_mode(recent.filter(_any_description(rows, texts))), limit)
    return Found(_closest_first(rows, found, texts), back_to)


def matching_id(rows: Any, term: str, limit: int) -> Any:
    texts = _pasted.readings(term)
    return _closest_first(rows, _by_id(rows, texts, limit), texts)


def _newest(parts: Iterable[Any], limit: int) -> set[Any]:
    return {pk for _time, pk in _ordering.first(parts, "-created_at", limit, "pk")}


def _end_of_stretch(rows: Any) -> datetime | None:
    times = rows.order_by("-created_at").values_list("created_at", flat=True)
    ends = [time for part in _ordering.by_mode(times) for time in part[STRETCH : STRETCH + 1]]
    return max(ends, default=None)


def _closest_first(rows: Any, pks: set[Any], texts: list[str]) -> Any:
    # `contains` minds case where MySQL's `=` does not.
    exact = [Q(key=t, key__contains=t) | Q(request_id=t, request_id__contains=t) for t in texts]
    ranks = [When(match, then=rank) for rank, match in enumerate([*exact, _any_id(texts)])]
    return rows.filter(pk__in=pks).order_by(Case(*ranks, default=len(ranks)), "-created_at")


# Ids


def _by_id(rows: Any, texts: list[str], limit: int) -> set[Any]:
    ways = [_any_id(texts)]
    if rows.model is not Reconciliation:
        ways.append(_id_spelt_anyhow(texts) & Q(state__in=UNRESOLVED))
    return {pk for way in ways for pk in _newest([rows.filter(way)], limit)}


def _any_id(texts: list[str]) -> Q:
    spelt = _pasted.spellings(texts)
    return Q(key__in=spelt) | Q(request_id__in=spelt) | Q(command_id__in=_pasted.uuids(texts))


def _id_spelt_anyhow(texts: list[str]) -> Q:
    """No index finds "pay_aB-1" from "PAY_AB1", so this is tried only where rows are few."""
    bare = [text.lower().replace("-", "") for text in texts]
    key, request_id = (Lower(Replace(column, Value("-"))) for column in ("key", "request_id"))
    return Q(In(key, bare)) | Q(In(request_id, bare))


# Callers, paths, functions' names and notes


def _any_description(rows: Any, texts: list[str]) -> Q:
    ways = [*map(_is_by, _callers(texts)), *map(_is_at, _endpoints(texts))]
    if rows.model is Reconciliation:
        text = texts[-1]
        ways += [Q(operator__iexact=text), Q(note__icontains=text), Q(notes__icontains=text)]
        ways.append(_id_spelt_anyhow(texts))
    return Q(*ways, _connector=Q.OR)


def _is_by(caller: str) -> Q:
    """A caller is stored as a name, and then perhaps a comma and the credential."""
    return Q(actor__iexact=caller) | Q(actor__istartswith=f"{caller},")


def _is_at(endpoint: str) -> Q:
    return Q(path=endpoint) | Q(path="", view_name=endpoint)


def _callers(texts: list[str]) -> set[str]:
    names = {text for text in (texts[0], texts[-1]) if not _is_path(text) and text[:1] != ","}
    return {"anonymous" if name.lower() == _display.caller("anonymous") else name for name in names}


def _endpoints(texts: list[str]) -> set[str]:
    found = set()
    for text in (texts[0], texts[-1]):
        if _is_path(text):
            path = escape_uri_path(unquote(text.rpartition(" ")[2].partition("?")[0])).rstrip("/")
            found |= {path, f"{path}/"}
        else:
            found.add(text)
    return found - {""}


def _is_path(text: str) -> bool:
    return text.rpartition(" ")[2].startswith("/")  # The lists show a path after its method.
