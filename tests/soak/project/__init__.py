"""The Django project under the soak."""

import os

# The fault that was planted, to see the audit fail.
PLANTED = os.environ.get("SOAK_PLANTED")
