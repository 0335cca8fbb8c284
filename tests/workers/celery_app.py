"""Laid out as Celery's guide for Django has it: nothing here sets Django up, or names our task."""

from celery import Celery

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
