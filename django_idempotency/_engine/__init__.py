"""Runs code once for each key, and keeps the records. It knows nothing of HTTP."""
