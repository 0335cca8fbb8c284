"""Finding rows from what an operator pasted.

Each way to match is a query of its own, so that each can stop early on its own index. One query
with OR would have to sort all the records of a busy caller.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from django.db.models import Case, Q, TextField, Value, When
from django.db.models.functions import Concat, Left, Lower, Replace, StrIndex
from django.db.models.lookups import Exact, In
from django.utils.encoding import escape_uri_path

from ..models import UNRESOLVED, Reconciliation
from . import _display, _pasted

# An index serves a search only if it is on these very expressions. An index entry is limited in
# size, while a caller and a path are not.
_INDEXED_LENGTH = 200
CALLER_NAME = Lower(
    Left(
        Left("actor", _INDEXED_LENGTH),
        StrIndex(Concat("actor", Value(","), output_field=TextField()), Value(",")) - 1,
    )
)
PATH_START = Left("path", _INDEXED_LENGTH)


def matching(rows: Any, term: str, limit: int) -> Any:
    """Up to `limit` of the newest rows for each way to match, the closest match of an id first."""
    texts = _pasted.readings(term)
    found = _newest(rows, _by_id(rows, texts), limit)
    if not (found and _is_for_an_id(rows, texts)):
        found |= _newest(rows, _by_description(rows, texts), limit)
    return _closest_first(rows, found, texts)


def has_match(rows: Any, term: str) -> bool:
    search = matching_id if _is_for_an_id(rows, _pasted.readings(term)) else matching
    return search(rows, term, 1).exists()


def matching_id(rows: Any, term: str, limit: int) -> Any:
    texts = _pasted.readings(term)
    return _closest_first(rows, _newest(rows, _by_id(rows, texts), limit), texts)


def _is_for_an_id(rows: Any, texts: list[str]) -> bool:
    """A UUID is seldom a caller's name, and not every database can index those."""
    return rows.model is not Reconciliation and bool(_pasted.uuids(texts))


def _newest(rows: Any, conditions: Iterator[Q], limit: int) -> set[Any]:
    newest = rows.order_by("-created_at").values_list("pk", flat=True)
    return {pk for condition in conditions for pk in newest.filter(condition)[:limit]}


def _closest_first(rows: Any, pks: set[Any], texts: list[str]) -> Any:
    # `contains` minds case where MySQL's `=` does not.
    exact = [Q(key=t, key__contains=t) | Q(request_id=t, request_id__contains=t) for t in texts]
    ranks = [When(match, then=rank) for rank, match in enumerate([*exact, _any_id(texts)])]
    return rows.filter(pk__in=pks).order_by(Case(*ranks, default=len(ranks)), "-created_at")


def _by_description(rows: Any, texts: list[str]) -> Iterator[Q]:
    for text in {texts[0], texts[-1]}:
        yield from _by_path(text) if text.rpartition(" ")[2].startswith("/") else _by_caller(text)
    if rows.model is Reconciliation:
        text = texts[-1]
        yield Q(operator__iexact=text) | Q(note__icontains=text) | Q(notes__icontains=text)


def _by_id(rows: Any, texts: list[str]) -> Iterator[Q]:
    yield _any_id(texts)
    # No index finds "pay_aB-1" from "PAY_AB1", so that is tried only where rows are few.
    few = Q() if rows.model is Reconciliation else Q(state__in=UNRESOLVED)
    bare = [text.lower().replace("-", "") for text in texts]
    key, request_id = (Lower(Replace(column, Value("-"))) for column in ("key", "request_id"))
    yield few & (Q(In(key, bare)) | Q(In(request_id, bare)))


def _any_id(texts: list[str]) -> Q:
    spelt = _pasted.spellings(texts)
    return Q(key__in=spelt) | Q(request_id__in=spelt) | Q(command_id__in=_pasted.uuids(texts))


def _by_path(text: str) -> Iterator[Q]:
    last_word = text.rpartition(" ")[2]  # The lists show a path after its method.
    path = escape_uri_path(unquote(last_word.partition("?")[0])).rstrip("/")
    for each in (path, f"{path}/"):
        whole = Q(path=each) if len(each) >= _INDEXED_LENGTH else Q()
        yield Q(Exact(PATH_START, each[:_INDEXED_LENGTH])) & whole


def _by_caller(text: str) -> Iterator[Q]:
    """A caller is stored as a name, and then perhaps a comma and the credential."""
    text = "anonymous" if text.lower() == _display.caller("anonymous") else text
    name, _comma, credential = text.partition(",")
    whole = Q(actor__iexact=text) if credential else Q()
    yield Q(Exact(CALLER_NAME, Lower(Value(name[:_INDEXED_LENGTH])))) & whole
