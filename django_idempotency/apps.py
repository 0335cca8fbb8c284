from django.apps import AppConfig, apps
from django.conf import settings
from django.core import checks
from django.utils.translation import gettext_lazy as _

from ._text import dotted_name


class IdempotencyConfig(AppConfig):
    name = "django_idempotency"
    verbose_name = _("Idempotency")
    # It is pinned, so that the project's DEFAULT_AUTO_FIELD never asks for a migration of ours.
    default_auto_field = "django.db.models.BigAutoField"

    def import_models(self) -> None:
        super().import_models()
        # This comes before any app is ready, which is when django-cachalot reads its settings.
        if apps.is_installed("cachalot"):
            # A cached query never sees time pass, so no call would come due and no key expire.
            uncachable = getattr(settings, "CACHALOT_UNCACHABLE_APPS", ())
            settings.CACHALOT_UNCACHABLE_APPS = [*uncachable, self.label]

    def ready(self) -> None:
        # Importing it from here connects Django's receiver, which resets the routers, before ours.
        from django.test.signals import setting_changed

        from . import queues
        from ._http.access import install_router
        from ._http.statements import watch_requests
        from ._views.checks import check_views
        from ._views.settings_checks import check_settings

        checks.register(check_settings, self.label)
        checks.register(check_views, self.label, checks.Tags.urls)
        install_router()
        setting_changed.connect(install_router)
        watch_requests()
        queue = getattr(settings, "IDEMPOTENCY_QUEUE", None)
        if queue in (queues.celery, dotted_name(queues.celery)):
            queues._celery_task()  # Celery's worker must know the task before the first message.
