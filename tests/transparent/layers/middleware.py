"""Middleware of each kind, made by a class and by a factory."""

from django.http import HttpResponse

from ..trace import Hook, Place
from .actions import CHANGES, make_action
from .registry import add_layer, anywhere

DJANGOS = {
    "common": "django.middleware.common.CommonMiddleware",
    "gzip": "django.middleware.gzip.GZipMiddleware",
    "x_frame_options": "django.middleware.clickjacking.XFrameOptionsMiddleware",
}
ON_RESPONSE = (
    "sets_tenant",
    "reports_status",
    "sets_cookie",
    "reads_data",
    "reads_response",
    "masks_and_renders_again",
    "changes_bytes",
    "writes_before",
    "writes_on_success",
)
ON_TEMPLATE_RESPONSE = ("reports_status", "reads_data", *CHANGES)


def as_class(action, hooks):
    class Middleware:
        def __init__(self, get_response):
            self.respond = action.decorate(get_response) if action else get_response

        def __call__(self, request):
            return self.respond(request)

    for name, hook in hooks.items():
        setattr(Middleware, name, hook)
    return Middleware


def as_factory(action, hooks):
    def factory(get_response):
        def middleware(request):
            return get_response(request)

        made = action.decorate(middleware) if action else middleware
        for name, hook in hooks.items():
            # Django names a hook's `__self__` in its errors, so it must be a bound method.
            setattr(made, name, hook.__get__(made))
        return made

    return factory


def add_path(name, subject, path):
    add_layer(name, subject, anywhere, lambda project: project.middleware.append(path))


def add_middleware(name, subject, middleware):
    # Django finds middleware by its dotted path.
    globals()[name] = middleware
    add_path(name, subject, f"{__name__}.{name}")


def template_hook(action):
    def process_template_response(self, request, response):
        action.hook.note()
        action.after(response)
        return response

    return {"process_template_response": process_template_response}


def view_hook(hook):
    def process_view(self, request, view, args, kwargs):
        cls = getattr(view, "cls", None) or getattr(view, "view_class", None)
        hook.note(f"saw the class {getattr(cls, '__name__', None)}")
        hook.note(f"saw csrf_exempt={getattr(view, 'csrf_exempt', False)}")

    return {"process_view": process_view}


def exception_hook(hook, *, answers):
    def process_exception(self, request, exception):
        hook.note(f"saw {type(exception).__name__}")
        return HttpResponse("Sorry.", status=418) if answers else None

    return {"process_exception": process_exception}


def add_each(kind, make):
    for action in ON_RESPONSE:
        name = f"{kind}_response_{action}"
        add_middleware(name, "middleware", make(make_action(action, Place.MIDDLEWARE, name), {}))

    for action in ON_TEMPLATE_RESPONSE:
        name = f"{kind}_template_{action}"
        hooks = template_hook(make_action(action, Place.TEMPLATE_HOOK, name))
        add_middleware(name, "template_hooks", make(None, hooks))

    name = f"{kind}_view_reads"
    add_middleware(name, "middleware", make(None, view_hook(Hook(Place.MIDDLEWARE, name))))

    for verb, answers in {"tracks": False, "answers": True}.items():
        name = f"{kind}_exception_{verb}"
        hooks = exception_hook(Hook(Place.MIDDLEWARE, name), answers=answers)
        add_middleware(name, "errors", make(None, hooks))


add_each("class", as_class)
add_each("factory", as_factory)

for name, path in DJANGOS.items():
    add_path(f"middleware_{name}", "djangos_middleware", path)
