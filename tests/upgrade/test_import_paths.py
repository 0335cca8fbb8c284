import pickle

from django_idempotency import Dialect, IdempotentMixin, KeyFormat, Policy, idempotent, scopes

MAKE = """
import pickle, django_idempotency as package
pickle.dumps([
    package.Policy(
        mode="receipt",
        key_format=package.KeyFormat("[0-9]+", "digits"),
        scope=scopes.combine(scopes.per_user, scopes.per_credential),
        dialect=package.Dialect(quoted_key=True),
    ),
    package.IdempotentMixin,
    package.idempotent,
    *(getattr(package, name) for name in package.__all__ if name[0].isupper()),
])
"""


def test_what_the_release_pickled_loads(old):
    policy, mixin, decorator, *classes = pickle.loads(old.evaluate(MAKE))
    assert policy == Policy(
        mode="receipt",
        key_format=KeyFormat("[0-9]+", "digits"),
        scope=scopes.combine(scopes.per_user, scopes.per_credential),
        dialect=Dialect(quoted_key=True),
    )
    assert (mixin, decorator, len(classes)) == (IdempotentMixin, idempotent, 6)
