"""The ways in for views: the decorators, their tables, and an adapter for each framework."""
