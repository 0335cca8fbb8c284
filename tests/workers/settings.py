from example_project import settings as example
from example_project.settings import *  # noqa: F403

ROOT_URLCONF = "tests.workers.recipes"
ALLOWED_HOSTS = ["*"]
INSTALLED_APPS = [*example.INSTALLED_APPS, "django_tasks", "django_tasks_db"]
TASKS = {"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}}
