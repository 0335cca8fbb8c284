from uuid import uuid4

from django.template import Library
from django.utils.html import format_html

from .._http.keys import FORM_FIELD

register = Library()


@register.simple_tag
def idempotency_key() -> str:
    """The hidden field that `presets.FORM` reads, with a new key each time."""
    return format_html('<input type="hidden" name="{}" value="{}">', FORM_FIELD, uuid4())
