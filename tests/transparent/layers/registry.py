from collections.abc import Callable
from dataclasses import dataclass

LAYERS = {}


@dataclass(frozen=True)
class Layer:
    name: str
    subject: str
    # Takes a stack, and says whether the layer can be part of it.
    fits: Callable
    # Takes a project, and changes it.
    apply: Callable


def add_layer(name, subject, fits, apply):
    LAYERS[name] = Layer(name, subject, fits, apply)


def layer(fits):
    """Makes a layer of a function. Its module is its subject."""

    def register(apply):
        subject = apply.__module__.rpartition(".")[2]
        add_layer(apply.__name__, subject, fits, apply)
        return apply

    return register


def anywhere(stack):
    return True


def on_drf(stack):
    return stack.is_drf


def on_drf_classes(stack):
    return stack.is_drf_class


def on_classes(stack):
    return stack.is_class


def on_ninja(stack):
    return stack.is_ninja


def except_on_ninja(stack):
    return not stack.is_ninja
