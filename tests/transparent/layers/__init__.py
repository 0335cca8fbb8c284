"""A layer is one ordinary thing that a project does. Each module holds those of one subject."""

from . import classes, decorators, errors, hooks, middleware, packages, rendering, responses
from .registry import LAYERS

__all__ = [
    "LAYERS",
    "classes",
    "decorators",
    "errors",
    "hooks",
    "middleware",
    "packages",
    "rendering",
    "responses",
]
