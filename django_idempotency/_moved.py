"""Pickles name the module that defined a class, so those of version 1.0 must stay importable."""

import sys

from ._adapters import classes, decorators
from ._core import context
from ._http import dialect, keys, policy, responses

_MODULES = {
    "_context": context,
    "_decorators": decorators,
    "_dialect": dialect,
    "_keys": keys,
    "_mixin": classes,
    "_policy": policy,
    "_responses": responses,
}
sys.modules.update({f"{__package__}.{old}": module for old, module in _MODULES.items()})
