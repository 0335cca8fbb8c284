"""The template tag that gives an HTML form its key."""

from uuid import uuid4

from django.template import Context, Library
from django.templatetags.static import static
from django.utils.html import format_html

from .._http.pages import ALREADY_SENT, FORM_FIELD, nonce

register = Library()


@register.simple_tag(takes_context=True)
def idempotency_key(context: Context) -> str:
    """Render the hidden field that `presets.FORM` reads. Put it inside the `<form>`.

    Args:
        context: The template's context, which Django passes. If its request has a nonce for a
            content security policy, the script gets that.

    Returns:
        The HTML of the field, with a new key each time, and of the tag that loads its script.
    """
    csp_nonce = nonce(getattr(context, "request", None))
    nonce_attribute = ""
    # A nonce is lazy, and false until it has been read, so it is compared with None.
    if csp_nonce is not None:
        nonce_attribute = format_html(' nonce="{}"', csp_nonce)
    return format_html(
        '<input type="hidden" name="{name}" value="{key}">'
        '<script src="{script}" data-already-sent="{already_sent}"{nonce}></script>',
        already_sent=ALREADY_SENT,
        name=FORM_FIELD,
        key=uuid4(),
        script=static("django_idempotency/form.js"),
        nonce=nonce_attribute,
    )
