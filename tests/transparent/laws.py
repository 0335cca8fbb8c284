"""The two laws, checked on one stack.

1. With a key or without, the client gets what the unprotected view gives, and the same code of
   the project's runs in the same order.
2. A repeat gets the first answer again, and the handler does not run. The view's own hooks see
   a request that was turned away. Decorators and middleware see the first answer.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace

from . import intended
from .intended import Repeat
from .serving import new_key, project_of, serve_unprotected, serving
from .trace import CALLED_BACK, CHANGED_DATA, WROTE, Place


@dataclass(frozen=True)
class Difference:
    request: str
    aspect: str
    expected: object
    got: object

    def __str__(self):
        return (
            f"{self.request}: {self.aspect}\n"
            f"  expected: {_show(self.expected)}\n"
            f"  got:      {_show(self.got)}"
        )


def _show(value):
    if isinstance(value, list):
        value = [str(each) for each in value]
    return re.sub(r"(Thank you\. )+", "Thank you...", str(value))


def differences_in(stack):
    plain = _baseline(stack)
    key = new_key()
    with serving(project_of(stack), placement=stack.placement) as send:
        first = send(key=key)
        repeat = send(key=key)
        keyless = None if stack.mode == "resumable" else send(key=None)

    comparisons = {
        "the first answer": _first_answer(stack, plain, first),
        "the repeat": _repeat(stack, plain, first, repeat),
        "without a key": _keyless(stack, keyless),
    }
    return [
        Difference(request, aspect, expected, got)
        for request, comparison in comparisons.items()
        for aspect, expected, got in comparison
        if expected != got
    ]


def _baseline(stack):
    return serve_unprotected(intended.with_edge_at_the_handler(project_of(stack)))


# Each comparison below yields an aspect's name, what the law expects, and what happened.


def _keyless(stack, answer):
    if answer is None:
        return
    if stack.is_receipt:
        yield from _first_answer(stack, _baseline(stack), answer)
        return
    # No mode applies to this request, so nothing at all may differ.
    plain = serve_unprotected(project_of(stack))
    yield from _same_answer(stack, plain, answer)
    yield "rows", plain.rows, answer.rows
    yield "hooks", plain.events, answer.events


def _first_answer(stack, plain, answer):
    yield from _same_answer(stack, plain, answer)
    yield "rows", _rows_of_first(stack, plain), answer.rows
    yield "hooks", _in_fixed_order(stack, plain), _in_fixed_order(stack, answer)
    yield from _renderings(stack, plain, answer)
    yield from _extra_runs(stack, plain, answer)
    if intended.is_page(stack):
        yield from _template_hooks_of_page(stack, plain, answer)


def _same_answer(stack, plain, answer):
    yield "error", plain.error, answer.error
    yield "status", plain.status, answer.status
    yield "body", *_bodies(stack, plain, answer)
    yield "headers", plain.headers, intended.without_our_headers(answer.headers)
    yield "cookies", plain.cookies, answer.cookies
    yield "tenant", plain.tenant, answer.tenant


def _bodies(stack, plain, answer):
    expected = _without_nonces(plain.body)
    answer = replace(answer, body=_without_nonces(answer.body))
    parsed = intended.without_command_id(stack, answer)
    if parsed is None or not expected.startswith(b"{"):
        return expected, answer.body
    return json.dumps(json.loads(expected)), json.dumps(parsed)


def _without_nonces(body):
    return re.sub(rb"nonce-\d+", b"nonce", body)


def _rows_of_first(stack, plain):
    if stack.is_receipt:
        return intended.rows_of_receipt(stack, plain)
    return intended.rows_of_reservation(stack, plain, _rows_at_edge(stack, plain))


def _rows_at_edge(stack, plain):
    """The rows that would last if nothing failed outside the view."""
    raising = ("outside_raises_after", "above_raises_after")
    calm = stack.without(
        *(name for name in raising if not intended.is_part_of_handler(stack, name))
    )
    if calm == stack:
        return plain.rows
    return _baseline(calm).rows


def _in_fixed_order(stack, answer):
    def is_fixed(event):
        if event.place == Place.TEMPLATE_HOOK:
            return not intended.is_page(stack)
        if intended.runs_at_the_edge(stack, event):
            return False
        return not intended.may_run_once_more(stack, event)

    return [event for event in answer.events if is_fixed(event)]


def _counts(stack, answer, selects):
    return Counter(event for event in answer.events if selects(stack, event))


def _count_within(event, allowed, count):
    expected = count if count in allowed else f"{allowed[0]} to {allowed[-1]}"
    return f"runs of {event.name}", expected, count


def _renderings(stack, plain, answer):
    before = _counts(stack, plain, intended.runs_at_the_edge)
    after = _counts(stack, answer, intended.runs_at_the_edge)
    for event in before | after:
        allowed = intended.allowed_renderings(stack, plain, before[event])
        yield _count_within(event, allowed, after[event])


def _extra_runs(stack, plain, answer):
    before = _counts(stack, plain, intended.may_run_once_more)
    after = _counts(stack, answer, intended.may_run_once_more)
    # An attempt that takes over also asks whether its caller may have the record.
    most_extra = 2 if stack.mode == "resumable" else 1
    for event in before | after:
        allowed = range(before[event], before[event] + most_extra + 1)
        yield _count_within(event, allowed, after[event])


def _template_hooks_of_page(stack, plain, answer):
    expected = plain.events_at(Place.TEMPLATE_HOOK)
    got = answer.events_at(Place.TEMPLATE_HOOK)
    if intended.has_draft(stack):
        got = _after_draft(expected, got)
    yield "template hooks", expected, got


def _after_draft(real, events):
    """The events that remain once each hook has been allowed one run before the real ones."""
    draft = events[: max(len(events) - len(real), 0)]
    runs = [event for event in draft if event.what == "ran"]
    if len(runs) != len(set(runs)):
        return events
    return events[len(draft) :]


def _repeat(stack, plain, first, repeat):
    match intended.repeat_of(stack, plain):
        case Repeat.RUNS_AGAIN:
            yield "is a replay", False, "idempotent-replay" in repeat.headers
            yield from _first_answer(stack, plain, repeat)
        case Repeat.IS_INDETERMINATE:
            turned_away = _turned_away(stack, 503)
            yield "handler", [], repeat.events_at(Place.HANDLER)
            yield "status", turned_away.status, repeat.status
            yield "tenant", turned_away.tenant, repeat.tenant
        case Repeat.IS_REPLAYED:
            yield from _replay(stack, first, repeat)


def _turned_away(stack, status):
    """What the unprotected project does with a request that it refuses with this status."""
    inside = [name for name in stack.layers if name.startswith("inside_")]
    inside += [name for name in stack.layers if intended.is_part_of_handler(stack, name)]
    return _baseline(replace(stack.without(*inside), ending=f"returned_{status}"))


def _replay(stack, first, repeat):
    yield "handler", [], repeat.events_at(Place.HANDLER)
    yield "error", first.error, repeat.error
    yield "status", first.status, repeat.status
    yield "body", *_replayed_bodies(stack, first, repeat)
    headers = intended.without_our_headers
    if intended.replays_djangos_page(stack, repeat):
        yield "content type", first.headers["content-type"], repeat.headers["content-type"]
    else:
        yield "headers", headers(first.headers), headers(repeat.headers)
        yield "cookies", intended.replayed_cookies(first), repeat.cookies
    yield "tenant", first.tenant, repeat.tenant

    turned_away = _turned_away(stack, 409)
    own = intended.own_hooks(stack)
    yield "the view's hooks", _done_at(own, turned_away), _done_at(own, repeat)
    yield "decorators and middleware", _done_outside(stack, first), _done_outside(stack, repeat)
    yield "rows", _rows_of_replay(stack, first, turned_away), repeat.rows
    yield (
        "errors seen",
        _errors_from_outside(stack, first),
        repeat.events_at(Place.EXCEPTION_HANDLER),
    )
    if not _is_rendered_again(stack, first):
        yield "renderings", [], repeat.events_at(Place.RENDERER)


def _is_rendered_again(stack, first):
    places = {*intended.around_the_view(stack), Place.TEMPLATE_HOOK, Place.MIDDLEWARE}
    return any(event.what == CHANGED_DATA for event in first.events_at(*places))


def _replayed_bodies(stack, first, repeat):
    if _is_rendered_again(stack, first):
        return _without_nonces(first.body), _without_nonces(repeat.body)
    return first.body, repeat.body


def _done_at(places, answer):
    """What a refusal holds is ours to say, so the view's work on its data is left out."""
    events = answer.events_at(*places)
    return [event for event in events if event.what not in (CHANGED_DATA, CALLED_BACK)]


def _done_outside(stack, answer):
    places = {*intended.around_the_view(stack), Place.TEMPLATE_HOOK, Place.MIDDLEWARE}
    return intended.as_on_replay(stack, answer.events_at(*places))


def _rows_of_replay(stack, first, turned_away):
    own = _writes_at(intended.own_hooks(stack), turned_away)
    if stack.is_atomic and stack.ending.startswith("raised"):
        # The replay of an error rolls the request back if the error did.
        own -= {event.name for event in first.events if event.what == WROTE} - set(first.rows)
    outside = _writes_at({*intended.around_the_view(stack), Place.MIDDLEWARE}, first)
    return sorted(own | outside | intended.committed_before_the_handler(stack, first))


def _writes_at(places, answer):
    written = {event.name for event in answer.events_at(*places) if event.what == WROTE}
    return written & set(answer.rows)


def _errors_from_outside(stack, first):
    """A decorator that raises after the first answer does so after the replay too."""
    events = first.events
    for index, event in enumerate(events):
        if event.what == "raised" and event.place in intended.around_the_view(stack):
            return [each for each in events[index:] if each.place == Place.EXCEPTION_HANDLER]
    return []
