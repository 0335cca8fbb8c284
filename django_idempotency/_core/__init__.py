"""Runs work once for each operation. It knows no framework, and nothing of HTTP."""
