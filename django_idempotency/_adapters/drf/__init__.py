"""Django REST framework's views."""
