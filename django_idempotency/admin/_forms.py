"""What an operator writes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from hashlib import sha256
from typing import Any, cast

from django import forms
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, QueryDict
from django.utils.translation import gettext_lazy as _

from .. import _settings
from .._encryption import keyring
from .._engine import values
from .._engine.rows import Result
from .._http.given_response import InvalidResponse, given_response
from .._phases import Phase
from ..models import Record
from ._ticks import Tick

LONGEST_NOTE = 2000
_BODILESS = (204, 205, 304)
_USUAL_STATUS = {"POST": 201, "DELETE": 204}
# Decoding a malformed typed value, such as a Decimal or a date, may raise any of these.
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def posted(request: HttpRequest) -> QueryDict | None:
    """The data to bind a form to. None leaves the form unbound."""
    return request.POST if request.method == "POST" else None


def chosen_ticks(request: HttpRequest) -> list[Tick]:
    """The rows that a confirmation is about: from its form, or from the link that led to it."""
    parameters = posted(request) or request.GET
    return [Tick.read(text) for text in dict.fromkeys(parameters.getlist("id"))]


def release_form(data: QueryDict | None, records: Sequence[Record]) -> NoteForm:
    if any(record.phase == Phase.ABANDONED for record in records):
        return StoppedWorkerForm(data)
    if len(records) == 1 and records[0].resume_within:
        return ResumeForm(data, records[0])
    return NoteForm(data)


def completion_form(data: QueryDict | None, record: Record) -> CompletionForm:
    if not record.method:
        return ResultForm(data)
    status = _USUAL_STATUS.get(record.method, 200)
    return ResponseForm(data, initial={"status": status, "object_hidden": status == 204})


class _MultilineField(forms.CharField):
    """A browser counts a line break as one character, and then sends two."""

    def to_python(self, value: object) -> str:
        return str(super().to_python(value)).replace("\r\n", "\n")


class NoteForm(forms.Form):
    note = _MultilineField(
        label=_("Note"),
        help_text=_("What you checked and what you found. It stays in the audit trail."),
        max_length=LONGEST_NOTE,
        widget=forms.Textarea({"rows": 3}),
    )


class StoppedWorkerForm(NoteForm):
    worker_stopped = forms.BooleanField(
        label=_("I have made sure that the worker has stopped"),
        label_suffix="",
        help_text=_("An abandoned worker may only be slow. If so, releasing runs its work twice."),
    )


class ResumeForm(NoteForm):
    reached = forms.MultipleChoiceField(
        label=_("Steps to waive"),
        help_text=_(
            "An attempt has to pass every step that an earlier one began. Tick only those that the "
            "code no longer reaches. If one was renamed, its work is done again under the new name."
        ),
        required=False,
        widget=forms.CheckboxSelectMultiple,
    )
    field_order = ("reached", "note")

    def __init__(self, data: QueryDict | None, operation: Record) -> None:
        super().__init__(data)
        names = list(operation.step_names or ())
        # A long `step_names` lacks its middle, so the steps' own records are read too.
        names.extend(operation.steps.values_list("step_name", flat=True))
        waived = operation.waived_steps or ()
        choices = [(name, name) for name in dict.fromkeys(names) if name not in waived]
        if choices:
            cast("forms.MultipleChoiceField", self.fields["reached"]).choices = choices
        else:
            del self.fields["reached"]


class CompletionForm(NoteForm):
    """What it would store is shown first, and saved only when it is sent again unchanged."""

    stored: Result

    def clean(self) -> dict[str, Any]:
        try:
            keyring()
        except ImproperlyConfigured as error:
            message = _("IDEMPOTENCY_ENCRYPTION_KEYS is unusable, so nothing can be stored.")
            raise forms.ValidationError(message) from error
        return self.cleaned_data

    def checksum(self) -> str:
        """Names the response in the preview, so that an edit after it is previewed too."""
        return sha256(repr(self.stored).encode()).hexdigest()

    def was_previewed(self) -> bool:
        # Our page always sends the field. A script that posts without it has nothing to look at.
        return self.data.get("previewed", self.checksum()) == self.checksum()


class ResultForm(CompletionForm):
    result = _MultilineField(
        label=_("Result"),
        help_text=_(
            "What the code returns when it succeeds, as JSON: null for None, and text in quotes. "
            'A Decimal is {"$type": "decimal", "value": "1.10"}, and likewise a "uuid", "date" or '
            '"datetime".'
        ),
        widget=forms.Textarea({"rows": 6, "class": "idempotency-code"}),
    )
    field_order = ("result", "note")

    def clean_result(self) -> object:
        try:
            result = values.decode(self.cleaned_data["result"])
            body = values.encode_plain(result)
        except json.JSONDecodeError as error:
            message = _("The result is not valid JSON: look at line %(line)s, column %(column)s.")
            place = {"line": error.lineno, "column": error.colno}
            raise forms.ValidationError(message, params=place) from error
        except _UNREADABLE as error:
            message = _("The result cannot be stored. Check its numbers, its depth and each $type.")
            raise forms.ValidationError(message) from error
        if len(body) > _settings.max_response_bytes():
            raise forms.ValidationError(_("The result is larger than a stored one may be."))
        self.stored = Result(None, "", body)
        return result


class ResponseForm(CompletionForm):
    status = forms.IntegerField(label=_("Status"))
    content_type = forms.CharField(
        label=_("Content type"), initial="application/json", required=False
    )
    body = _MultilineField(
        label=_("Body"),
        help_text=_("What the endpoint answers when it succeeds. It is sent as you write it."),
        required=False,
        widget=forms.Textarea({"rows": 6, "class": "idempotency-code"}),
    )
    headers = forms.CharField(
        label=_("Headers"),
        help_text=_("One on each line, such as Location: /payouts/7/"),
        required=False,
        widget=forms.Textarea({"rows": 2, "class": "idempotency-code"}),
    )
    object_hidden = forms.BooleanField(
        label=_("The request deleted its object, or put it out of the caller's reach"),
        label_suffix="",
        help_text=_("A retry then gets this response even though the object cannot be found."),
        required=False,
    )
    no_body = forms.BooleanField(
        label=_("The endpoint really answers with no body"), label_suffix="", required=False
    )
    field_order = ("status", "content_type", "body", "no_body", "headers", "object_hidden", "note")

    def clean_headers(self) -> dict[str, str]:
        headers: dict[str, str] = {}
        for number, line in enumerate(self.cleaned_data["headers"].splitlines(), start=1):
            if not line.strip():
                continue
            name, colon, value = line.partition(":")
            if not colon or name[:1].isspace():
                message = _(
                    "Line %(number)s is not “Name: value”. A header cannot hold a line break."
                )
                raise forms.ValidationError(message, params={"number": number})
            name = name.strip()
            if any(name.lower() == earlier.lower() for earlier in headers):
                message = _("Line %(number)s repeats a header.")
                raise forms.ValidationError(message, params={"number": number})
            headers[name] = value.strip()
        return headers

    def clean(self) -> dict[str, Any]:
        data = super().clean()
        # A field that is missing here already has an error of its own.
        if not all(name in data for name in ("status", "body", "headers", "content_type")):
            return data
        try:
            self.stored = given_response(
                data["status"], data["body"], data["headers"], data["content_type"]
            )
        except InvalidResponse as error:
            self.add_error(error.part, str(error))
            return data
        # The other fields become the arguments of `reconciliation.complete()`.
        is_meant_to_be_empty = data.pop("no_body")
        lacks_body = not self.stored.body and data["status"] not in _BODILESS
        if lacks_body and not is_meant_to_be_empty:
            self.add_error("no_body", _("The body is empty. Write one, or tick this box."))
        return data
