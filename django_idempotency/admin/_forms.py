"""What an operator writes."""

from __future__ import annotations

import json
from hashlib import sha256
from typing import Any

from django import forms
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from .. import _settings
from .._encryption import keyring
from .._engine import values
from .._engine.rows import Result
from .._http.given_response import InvalidResponse, given_response
from .._phases import Phase

_BODILESS = (204, 205, 304)
# What the readers of typed values raise, between them.
_UNREADABLE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)


def posted(request: HttpRequest) -> Any:
    return request.POST if request.method == "POST" else None


def release_form(data: Any, records: list[Any]) -> NoteForm:
    if any(record.phase == Phase.ABANDONED for record in records):
        return StoppedWorkerForm(data)
    if len(records) == 1 and records[0].resume_within:
        return ResumeForm(data, records[0])
    return NoteForm(data)


def completion_form(data: Any, record: Any) -> CompletionForm:
    if not record.method:
        return ResultForm(data)
    status = {"POST": 201, "DELETE": 204}.get(record.method, 200)
    return ResponseForm(data, initial={"status": status, "object_hidden": status == 204})


class _Lines(forms.CharField):
    """A browser counts a line break as one character, and then sends two."""

    def to_python(self, value: Any) -> str:
        return str(super().to_python(value)).replace("\r\n", "\n")


class NoteForm(forms.Form):
    note = _Lines(
        label=_("Note"),
        help_text=_("What you checked and what you found. It stays in the audit trail."),
        max_length=2000,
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

    def __init__(self, data: Any, operation: Any) -> None:
        super().__init__(data)
        waived = operation.waived_steps or ()
        names = [
            *(operation.step_names or ()),
            *operation.steps.values_list("step_name", flat=True),
        ]
        choices = [(name, name) for name in dict.fromkeys(names) if name not in waived]
        self.fields["reached"].choices = choices  # type: ignore[attr-defined]
        if not choices:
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
    result = _Lines(
        label=_("Result"),
        help_text=_(
            "What the code returns when it succeeds, as JSON: null for None, and text in quotes. "
            'A Decimal is {"$type": "decimal", "value": "1.10"}, and likewise a "uuid", "date" or '
            '"datetime".'
        ),
        widget=forms.Textarea({"rows": 6, "class": "idempotency-code"}),
    )
    field_order = ("result", "note")

    def clean_result(self) -> Any:
        try:
            result = values.decode(self.cleaned_data["result"].encode())
            body = values.encode(result)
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
    body = _Lines(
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
            elif name.strip().lower() in map(str.lower, headers):
                message = _("Line %(number)s repeats a header.")
            else:
                headers[name.strip()] = value.strip()
                continue
            raise forms.ValidationError(message, params={"number": number})
        return headers

    def clean(self) -> dict[str, Any]:
        data = super().clean()
        parts = ("status", "body", "headers", "content_type")
        if not all(part in data for part in parts):
            return data
        try:
            self.stored = given_response(*(data[part] for part in parts))
        except InvalidResponse as error:
            self.add_error(error.part, str(error))
            return data
        if not (data.pop("no_body") or self.stored.body or data["status"] in _BODILESS):
            self.add_error("no_body", _("The body is empty. Write one, or tick this box."))
        return data
