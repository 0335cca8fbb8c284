"""Who called, as a record says it."""

from typing import Any

from django.conf import settings
from django.db.models import Model

from ._text import storable


def actor(user: Any, credential: Any) -> str:
    """Who called, for people to read. A token's str() and primary key can be its secret."""
    parts = []
    if getattr(user, "is_authenticated", False):
        name = user.get_username() if hasattr(user, "get_username") else ""
        parts.append(str(name or f"{user.__class__.__name__} {getattr(user, 'pk', '')}"))
    application = getattr(credential, "application_id", None)
    if application:
        parts.append(f"application {application}")
    elif isinstance(credential, Model) and isinstance(credential.pk, int):
        parts.append(f"{type(credential).__name__} {credential.pk}")
    elif isinstance(credential, Model) and not parts:
        parts.append(type(credential).__name__)
    return storable(", ".join(parts)) or "anonymous"


def caller_id(user: Any) -> str:
    """Who called, in a form that outlasts a change of name. Empty if it was no user."""
    if not getattr(user, "is_authenticated", False) or getattr(user, "pk", None) is None:
        return ""
    if isinstance(user, Model):
        model = user._meta.concrete_model or type(user)
        # A proxy or a child of the user model is the same person.
        labels = [each._meta.label_lower for each in (model, *model._meta.get_parent_list())]
        kind = "user" if settings.AUTH_USER_MODEL.lower() in labels else labels[0]
    else:
        kind = user.__class__.__name__
    return storable(f"{kind}:{user.pk}")
