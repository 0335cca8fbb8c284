"""The quick way to canonical JSON must give the bytes of the slow one, which defines them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from django_idempotency._engine.canonical import (
    MAX_DEPTH,
    TooDeep,
    _by_json_module,
    _value_by_value,
    canonical_json,
)

pytestmark = pytest.mark.any_database
seeded = settings(max_examples=600, derandomize=True, deadline=None, database=None)

# JSON is built as text, since data has no repeated names and no spelling for a number.
NUMBERS = ["0", "-0", "-0.0", "-0e0", "7", "-10", "1.0", "1.50", "1E+2", "1e999", "0.1e-07"]
ODDITIES = ["true", "null", "NaN", "-Infinity", "9" * 5000, "0.10000000000000001"]
STRING_PIECES = [
    *("a", "b", " ", ":", ",", "[", "]", "{", "}", "-0", "1.5", "é", "🧾", "\uffff", "\x7f"),
    *(r"\\", r"\"", r"\/", r"\n", r"\u0061", r"\u0022", r"\u005c", r"\u005b", r"\ud83e"),
    *(r"\uddfe", r"\u003a", r"\u003A", r"\u0000", r"\b", r"\b ", r" \b", r"\u0008 ", r" \u0008"),
]
spaces = st.sampled_from(["", "", " ", "\r\n\t"])
strings = st.lists(st.sampled_from(STRING_PIECES), max_size=3).map(lambda s: f'"{"".join(s)}"')


def spaced(texts):
    return st.tuples(spaces, texts, spaces).map("".join)


def containers(values):
    members = st.tuples(spaced(strings | st.just('"a"')), values).map(":".join)
    arrays = st.lists(values, max_size=3).map(lambda items: f"[{','.join(items)}]")
    return spaced(arrays | st.lists(members, max_size=3).map(lambda m: "{" + ",".join(m) + "}"))


texts = st.recursive(
    spaced(st.sampled_from(NUMBERS + ODDITIES) | strings), containers, max_leaves=6
)


def outcome(function, argument):
    try:
        return function(argument)
    except ValueError as error:
        return type(error)


@seeded
@given(texts, st.sampled_from([0, 0, MAX_DEPTH - 2, MAX_DEPTH - 1, MAX_DEPTH]))
def test_both_ways_agree(text, depth):
    text = "[" * depth + text + "]" * depth
    assert outcome(canonical_json, text.encode()) == outcome(_value_by_value, text)


@settings(seeded, max_examples=200)
@given(texts, st.data())
def test_both_ways_agree_on_damaged_json(text, data):
    lost = data.draw(st.integers(0, len(text) - 1))
    text = text[:lost] + text[lost + 1 :]
    assert outcome(canonical_json, text.encode()) == outcome(_value_by_value, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[-0, 0]", "[-0,0]"),
        ("-0", "-0"),
        ('{"b": 1, "a": 3, "a": 2}', '{"a":3,"a":2,"b":1}'),
        (r'{"a": 1, "a": "\u003a"}', '{"a":1,"a":":"}'),
        (r'["\b 1.5 \b", 1.5]', r'["\b 1.5 \b",1.5]'),
        (r'["\u0008 1.5 \u0008", 1.5]', r'["\b 1.5 \b",1.5]'),
        (r'[" \\b", "\\\b ", 1.5]', r'[" \\b","\\\b ",1.5]'),
        (r'[" \u005c\u0062", "\"\\b ", 1.5]', r'[" \\b","\"\\b ",1.5]'),
        ("9" * 5000, "9" * 5000),
    ],
    ids=lambda text: text[:30],
)
def test_what_the_json_module_would_spell_otherwise(text, expected):
    assert canonical_json(text.encode()) == expected


def test_ordinary_json_goes_the_quick_way():
    text = (
        '{"total": 10.50, "at": "2026-01-02T03:04:05-03:00", "sku": "A-0", "note": "\\"[é\\\\bin"}'
    )
    assert _by_json_module(text) == _value_by_value(text)


def test_brackets_in_strings_are_no_nesting():
    deepest = "[" * MAX_DEPTH + r'"\\","[\"{"' + "]" * MAX_DEPTH
    assert canonical_json(deepest.encode()) == deepest
    with pytest.raises(TooDeep):
        canonical_json(f'["]]",{deepest}]'.encode())
