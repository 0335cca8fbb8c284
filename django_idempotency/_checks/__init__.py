"""System checks: one id for each way in which a project can be misconfigured."""
