"""The failures that the package itself words. They are stored in English, and shown translated."""

import re
from functools import cache

from django.utils.translation import gettext, gettext_noop

_TEXTS = (
    gettext_noop("its worker never reported back"),
    gettext_noop("its process was killed by %(a)s"),
    gettext_noop("its process exited with status %(a)s"),
    gettext_noop("its process stopped answering"),
    gettext_noop("its database did not take its outcome"),
    gettext_noop("it was killed at its time_limit of %(a)s s"),
    gettext_noop("it was killed when its worker was stopped"),
    gettext_noop("it waited for all of its give_up_after"),
    gettext_noop("it waited for longer than its retention, so an earlier run may be forgotten"),
    gettext_noop("its result was not stored"),
    gettext_noop("the worker knows no function of this name"),
    gettext_noop("its module, %(a)s, raised %(b)s when it was imported"),
    gettext_noop("it succeeded after its key was released"),
    gettext_noop("its code is no longer resumable, so a release runs it from its start"),
    gettext_noop("the result of the step %(a)s is not stored"),
    gettext_noop("the step %(a)s has other arguments than it had"),
    gettext_noop("the unfinished step %(a)s is no longer resumable"),
    gettext_noop("an attempt did not reach the earlier step %(a)s"),
    gettext_noop("%(a)s, after a statement had committed the receipt's transaction"),
    gettext_noop("returned, %(a)s"),
    # These are the notes of a lookup's decisions.
    gettext_noop("It had happened."),
    gettext_noop("It had not happened."),
)
_PRIVATE_CLASS = re.compile(r"django_idempotency\._[\w.]+")


def in_words(failure: str) -> str:
    # The name of one of our private classes would tell an operator nothing.
    return _PRIVATE_CLASS.sub(gettext("an error inside the idempotency layer"), translated(failure))


def translated(text: str) -> str:
    for template in _TEXTS:
        found = _pattern(template).fullmatch(text)
        if found:
            return gettext(template) % found.groupdict()
    return text


@cache
def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"%\\\((\w)\\\)s", r"(?P<\1>.*)", re.escape(template)))
