"""What DRF's parsers mean for a request's body and its fingerprint."""

import copy
from typing import Any

import rest_framework
from django.http import QueryDict
from django.http.request import RawPostDataException
from django.utils.datastructures import MultiValueDict
from django.utils.version import get_version_tuple
from rest_framework import exceptions
from rest_framework.parsers import FormParser, JSONParser

from .._http import bodies, fingerprints

# Earlier versions hand these parsers the stream, to which Django applies no limit.
_PARSERS_OBEY_SIZE_LIMIT = get_version_tuple(rest_framework.VERSION) >= (3, 17, 2)
# The methods through which DRF's generic views get from an HTTP method to `request.data`.
_GENERIC_STEPS = {
    "POST": ("post", "create"),
    "PUT": ("put", "update"),
    "PATCH": ("patch", "partial_update", "update"),
}


def pick_and_guard_parser(request: Any) -> object:
    """The parser that DRF will pick, if any. The request gets a copy that refuses deep nesting."""
    try:
        picked = request.negotiator.select_parser(request, request.parsers)
    except Exception:
        return None  # A handler that parses meets the same error. One that does not is spared it.
    if picked is not None:
        guarded = _refusing_too_deep(picked)
        request.parsers = [guarded if each is picked else each for each in request.parsers]
    return picked


def _refusing_too_deep(parser: Any) -> Any:
    """A copy that raises ParseError where the parser would raise RecursionError.

    The fingerprint does not foresee them all: the handler parses with less stack left, and in
    other formats. A wrapper would not do, since DRF looks at the parser's class.
    """

    def parse(*args: Any, **kwargs: Any) -> Any:
        try:
            return parser.parse(*args, **kwargs)
        except RecursionError:
            raise exceptions.ParseError(str(fingerprints.nested_too_deeply())) from None

    guarded = copy.copy(parser)
    guarded.parse = parse
    return guarded


class Fingerprinter(fingerprints.Fingerprinter):
    def __init__(self, request: Any) -> None:
        super().__init__(request._request, request.content_type)
        self.drf_request = request
        self.method = request.method
        self.parser = pick_and_guard_parser(request)
        self.parses_json = isinstance(self.parser, JSONParser)

    def refuse_unread(self) -> None:
        if _PARSERS_OBEY_SIZE_LIMIT and isinstance(self.parser, JSONParser | FormParser):
            bodies.require_within_limit(self.request)
        has_body = bodies.announced_length(self.request)
        if has_body and self.parser is None and self._handler_is_generic():
            self.drf_request.data  # noqa: B018 (it raises DRF's own 415)

    def _handler_is_generic(self) -> bool:
        """Only DRF's own handlers surely parse. A project's may take any body, or ignore it."""
        view = self.drf_request.parser_context.get("view")
        names = _GENERIC_STEPS.get(str(self.method), ())
        return bool(names) and all(
            getattr(step, "__module__", "") in ("rest_framework.generics", "rest_framework.mixins")
            and getattr(step, "__name__", "") in names
            for step in (getattr(view, name, None) for name in names)
        )

    def describe_consumed_body(self) -> str:
        request = self.drf_request
        try:
            data = request.data
            files = request.FILES
        except RawPostDataException as error:
            raise fingerprints.stream_is_gone() from error
        if self.media_type == fingerprints.MULTIPART:
            if isinstance(request.POST, QueryDict) and isinstance(files, MultiValueDict):
                return fingerprints.describe_upload(request.POST, files)
            return fingerprints.describe_data([request.POST, files])  # As a project shaped it.
        if list(data if files else ()) == ["file"]:  # FileUploadParser: the file is the body.
            return fingerprints.describe_file(files["file"])
        if isinstance(data, QueryDict) and data and isinstance(self.parser, FormParser):
            return fingerprints.describe_form(data.urlencode().encode())
        return fingerprints.describe_data(data)
