"""Retrying clients against a ledger that is upgraded, encrypted and killed as they go."""
