"""Django's own function and class views."""
