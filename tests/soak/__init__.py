"""Retrying clients against a ledger that is encrypted and killed as they go."""
