from django.core.checks import CheckMessage, Error, Warning


def error(code: str, message: str, hint: str) -> CheckMessage:
    return Error(message, hint=hint, id=f"django_idempotency.{code}")


def warning(code: str, message: str, hint: str) -> CheckMessage:
    return Warning(message, hint=hint, id=f"django_idempotency.{code}")
