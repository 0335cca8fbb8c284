"""The same comparison, with published renderers, parsers and exception handlers."""

from itertools import product

import pytest

from .search import assert_laws_hold
from .stacks import MODES, Stack

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

PACKAGES = [
    "camel_case",
    "standardized_errors",
    "orjson",
    "json_api",
    "camel_case standardized_errors",
    "orjson standardized_errors",
]
COMPANIONS = [
    "",
    "atomic_requests",
    "data_decimal data_datetime data_uuid data_lazy_string",
    "class_response_masks_and_renders_again",
    "factory_template_masks_in_place",
    "outside_masks_in_place",
    "outside_gzip_page class_template_masks_in_place",
    "outside_masks factory_response_changes_bytes",
]
PLACES = [("drf", "class"), ("drf", "protect"), ("drf_function", "below_api_view")]
ENDINGS = ["created", "returned_400", "raised_400", "crash"]


@pytest.mark.parametrize("companions", COMPANIONS)
@pytest.mark.parametrize("packages", PACKAGES)
def test_a_package_works_as_it_does_unprotected(packages, companions):
    layers = (*packages.split(), *companions.split())
    assert_laws_hold(
        Stack(adapter, placement, mode, ending, layers)
        for (adapter, placement), mode, ending in product(PLACES, MODES, ENDINGS)
    )
