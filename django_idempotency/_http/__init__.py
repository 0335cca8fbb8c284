"""Requests and responses as Django has them, in the core's terms. It knows no other framework."""
