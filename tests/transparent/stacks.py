"""A stack names one view, and everything that a project has put around it."""

from dataclasses import dataclass, replace

PLACEMENTS = {
    "drf": ("class", "mixin", "method", "decorated_handler", "protect"),
    "drf_function": ("above_api_view", "below_api_view", "protect"),
    "adrf": ("class", "mixin", "method", "decorated_handler", "protect"),
    "django_function": ("function",),
    "django_class": ("class", "mixin", "method", "decorated_handler"),
    "async_function": ("function",),
    "async_class": ("class", "mixin", "method"),
    "ninja": ("function",),
    "async_ninja": ("function",),
}
MODES = ("receipt", "receipt_with_client_errors", "reservation", "resumable")
SUCCESSES = ("created", "no_content", "redirect")
CLIENT_ERRORS = ("returned_400", "raised_400", "raised_404")
FAILURES = ("returned_500", "crash")
ENDINGS = (*SUCCESSES, *CLIENT_ERRORS, *FAILURES)


@dataclass(frozen=True)
class Stack:
    adapter: str
    placement: str
    mode: str = "receipt"
    ending: str = "created"
    # Of two layers in one place, the earlier is the nearer to the client.
    layers: tuple[str, ...] = ()

    def __str__(self):
        """The options that replay it."""
        return (
            f"--adapter {self.adapter} --placement {self.placement} --mode {self.mode} "
            f"--ending {self.ending} --layers {' '.join(self.layers)}"
        )

    def without(self, *layers):
        return replace(self, layers=tuple(name for name in self.layers if name not in layers))

    @property
    def is_drf(self):
        return self.adapter in ("drf", "drf_function", "adrf")

    @property
    def is_ninja(self):
        return self.adapter in ("ninja", "async_ninja")

    @property
    def is_django(self):
        return not self.is_drf and not self.is_ninja

    @property
    def is_async(self):
        return self.adapter in ("adrf", "async_function", "async_class", "async_ninja")

    @property
    def is_class(self):
        return self.adapter in ("drf", "adrf", "django_class", "async_class")

    @property
    def is_drf_class(self):
        return self.is_drf and self.is_class

    @property
    def is_handler_only(self):
        """The protection goes around the handler alone, and not around the view."""
        return self.placement in ("decorated_handler", "below_api_view")

    @property
    def is_receipt(self):
        return self.mode.startswith("receipt")

    @property
    def is_atomic(self):
        return "atomic_requests" in self.layers
