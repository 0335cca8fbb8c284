"""The Django project under the soak. It runs on the release's code as well as on today's."""

import os

import django_idempotency

IS_RELEASE = not hasattr(django_idempotency, "once")
# The fault that was planted, to see the audit fail.
PLANTED = os.environ.get("SOAK_PLANTED")
