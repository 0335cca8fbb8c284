from uuid import uuid4

from django.template import Context, Library
from django.templatetags.static import static
from django.utils.html import format_html

from .._http.pages import FORM_FIELD, nonce

register = Library()


@register.simple_tag(takes_context=True)
def idempotency_key(context: Context) -> str:
    """The hidden field that `presets.FORM` reads, with a new key each time, and its script."""
    allowed_by = nonce(getattr(context, "request", None))
    return format_html(
        '<input type="hidden" name="{}" value="{}"><script src="{}"{}></script>',
        FORM_FIELD,
        uuid4(),
        static("django_idempotency/form.js"),
        "" if allowed_by is None else format_html(' nonce="{}"', allowed_by),
    )
