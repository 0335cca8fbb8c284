"""Queued calls: an outbox in front of `once` functions, and the worker that empties it."""
