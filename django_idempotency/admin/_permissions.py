"""The names of the console's permissions, in the project's language."""

from typing import Any

from django.apps import AppConfig, apps
from django.conf import settings
from django.contrib.auth.management import create_permissions
from django.db import router
from django.utils import translation
from django.utils.translation import gettext_noop

_NAMES = (
    gettext_noop("Can view reservation"),
    gettext_noop("Can view receipt"),
    gettext_noop("Can view queued call"),
    gettext_noop("Can view audit entry"),
    gettext_noop("Can release or complete an indeterminate reservation"),
    gettext_noop("Can view stored responses"),
    gettext_noop("Can erase stored responses"),
)


def translate_names(app_config: AppConfig, using: str, **kwargs: Any) -> None:
    """After a migration, put our permissions' names in the project's language."""
    if app_config.label != "django_idempotency":
        return
    translations = _translations()
    if not translations:
        return
    try:
        permission_model = kwargs.get("apps", apps).get_model("auth", "Permission")
    except LookupError:
        return
    if not router.allow_migrate_model(using, permission_model):
        return
    # Django's own receiver, which creates the permissions, may run after this one.
    create_permissions(app_config, using=using, **kwargs)
    ours = permission_model.objects.using(using).filter(content_type__app_label=app_config.label)
    for name, translated in translations.items():
        ours.filter(name=name).update(name=translated)


def _translations() -> dict[str, str]:
    """The names that differ in the project's language, by their English originals."""
    with translation.override(settings.LANGUAGE_CODE):
        translations = {name: translation.gettext(name) for name in _NAMES}
    return {name: translated for name, translated in translations.items() if translated != name}
