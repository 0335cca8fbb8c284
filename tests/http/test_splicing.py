"""`meta.command_id` in bodies of any shape and size."""

import json
import tracemalloc

import pytest
from django.http import HttpResponse
from hypothesis import given, settings
from hypothesis import strategies as st
from rest_framework.response import Response

from django_idempotency._http.splicing import with_command_id
from tests.support.api import refusal

pytestmark = pytest.mark.any_database

texts = st.sampled_from(["meta", "command_id"]) | st.text('a"\\{}[],: é\n', max_size=4)
values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)
documents = st.dictionaries(texts, values | st.dictionaries(texts, values, max_size=2), max_size=4)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(documents, st.sampled_from([None, 1]), st.booleans())
def test_it_does_what_editing_the_parsed_body_would(document, indent, ascii_only):
    body = json.dumps(document, indent=indent, ensure_ascii=ascii_only).encode()
    spliced = with_command_id(body, "id", parse=False)
    assert spliced == with_command_id(body, "id", parse=True)
    meta = document.get("meta", {})
    if isinstance(meta, dict) and "command_id" not in meta:
        assert json.loads(spliced) == {**document, "meta": {**meta, "command_id": "id"}}
    else:
        assert spliced is None


@pytest.mark.parametrize("parse", [True, False])
@pytest.mark.parametrize("body", [b"", b"[{}]", b'{"a":[1}', b'{"a":"}', b'{"a":1}\n{"a":2}'])
def test_what_is_not_one_object_is_left_alone(body, parse):
    assert with_command_id(body, "id", parse=parse) is None


def written_in_parts(request):
    response = HttpResponse(content_type="text/csv")
    response.writelines(b"%1000d" % n for n in range(5000))
    return response


@pytest.mark.parametrize(
    "act",
    [
        lambda request: Response({"rows": [{"id": n, "meta": [n]} for n in range(30_000)]}),
        lambda request: Response([[n, str(n)] for n in range(30_000)]),
        written_in_parts,
    ],
    ids=["object", "list", "parts"],
)
@pytest.mark.slow
def test_a_response_too_large_to_store_takes_no_more_memory(mode, serve, alice, settings, act):
    def peak(method):
        tracemalloc.start()
        try:
            assert alice.send(method, "/x/").status_code == 200
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 1000
    serve(act, methods={"POST"})
    alice.post(key="warm-up")
    assert peak("POST") < peak("PUT") * 1.02
    assert refusal(alice.post()) == (410, "response_gone")


def test_a_response_too_large_to_store_still_gets_its_command_id(serve, alice, settings):
    settings.IDEMPOTENCY_MAX_RESPONSE_BYTES = 10
    serve(lambda request: Response({"meta": {"page": 1}, "rows": [1, 2]}), mode="receipt")
    response = alice.post()
    assert response.json()["meta"] == {"page": 1, "command_id": response["Command-Id"]}
