"""Makes stacks from seeds, and shrinks one that breaks a law."""

from collections import defaultdict
from dataclasses import replace
from random import Random

from .laws import differences_in
from .layers import LAYERS
from .stacks import ENDINGS, MODES, PLACEMENTS, Stack

MOST_LAYERS = 5
# DRF has the most hooks, and a success has the most to replay.
ADAPTERS = (*PLACEMENTS, "drf", "drf", "drf", "drf")
LIKELY_ENDINGS = (*ENDINGS, *["created"] * 6)


def stack_from(seed):
    random = Random(seed)
    adapter = random.choice(ADAPTERS)
    stack = Stack(
        adapter=adapter,
        placement=random.choice(PLACEMENTS[adapter]),
        mode=random.choice(MODES),
        ending=random.choice(LIKELY_ENDINGS),
    )
    # The subject is drawn first, so that one with many layers does not crowd out the others.
    subjects = _layers_by_subject(stack)
    chosen = random.choices(sorted(subjects), k=random.randint(1, MOST_LAYERS))
    layers = [random.choice(subjects[subject]) for subject in chosen]
    if "settings" in subjects and random.random() < 0.4:
        layers.append("atomic_requests")
    return replace(stack, layers=tuple(dict.fromkeys(_workable(layers))))


def _workable(layers):
    """Even unprotected, a response that is rendered again keeps its old encoding and length."""
    if not any("gzip" in name or name == "middleware_common" for name in layers):
        return layers
    return [name for name in layers if not name.endswith("renders_again")]


def _layers_by_subject(stack):
    subjects = defaultdict(list)
    for layer in LAYERS.values():
        if layer.fits(stack) and layer.subject != "packages":
            subjects[layer.subject].append(layer.name)
    return subjects


def shrink(stack):
    """Drops layers for as long as the stack still breaks a law."""
    for name in stack.layers:
        smaller = stack.without(name)
        if differences_in(smaller):
            return shrink(smaller)
    return stack


def report(stack):
    lines = [f"Layers: {', '.join(stack.layers) or 'none'}"]
    lines.extend(str(difference) for difference in differences_in(stack))
    lines.append(f"Replay it with: python -m tests.transparent {stack}")
    return "\n".join(lines)


def failures_among(stacks):
    """The smallest form of each stack that breaks a law."""
    for stack in stacks:
        if differences_in(stack):
            yield shrink(stack)


def assert_laws_hold(stacks):
    failure = next(failures_among(stacks), None)
    if failure:
        raise AssertionError(report(failure))
