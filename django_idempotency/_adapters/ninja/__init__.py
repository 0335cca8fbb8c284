"""django-ninja's operations."""
