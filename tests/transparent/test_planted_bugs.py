"""A comparison that found nothing would prove nothing, unless it finds these."""

import pytest

from . import bugs
from .laws import differences_in
from .search import failures_among, report, shrink, stack_from
from .stacks import Stack

pytestmark = pytest.mark.any_database


def drf_class(*layers):
    return Stack("drf", "class", layers=layers)


@pytest.mark.parametrize(
    ("bug", "layers", "expected"),
    [
        (bugs.renders_early, ["outside_masks"], "the first answer: body"),
        (bugs.forgets_keys, [], "the repeat: handler"),
        (bugs.skips_finalize_response_on_a_repeat, ["initial_sets_tenant"], "the repeat: tenant"),
        (bugs.makes_a_subclass, ["class_keyword_denies"], "the first answer: status"),
    ],
)
def test_a_planted_bug_is_named(bug, layers, expected):
    stack = drf_class(*layers)
    assert differences_in(stack) == []
    with bugs.plant(bug):
        assert expected in report(stack)


def test_generated_stacks_catch_a_planted_bug():
    stacks = (stack_from(seed) for seed in range(1000))
    classes = (stack for stack in stacks if (stack.adapter, stack.placement) == ("drf", "class"))
    with bugs.plant(bugs.renders_early):
        failure = next(failures_among(classes))
    assert differences_in(failure) == []


def test_a_failure_shrinks_to_the_layer_that_matters():
    stack = drf_class("data_uuid", "outside_masks", "middleware_common", "atomic_requests")
    with bugs.plant(bugs.renders_early):
        assert shrink(stack) == drf_class("outside_masks")
