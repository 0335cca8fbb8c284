"""The transactions of ATOMIC_REQUESTS, opened in Django's place so that the core can end them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from asgiref.sync import iscoroutinefunction
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.wsgi import WSGIRequest
from django.db import connections

from .._db.transactions import Block
from .policy import Policy
from .threads import in_own_thread, run_handler


def with_request_blocks(view: Callable[..., Any]) -> Callable[..., Any]:
    def sync_view(request: Any, *args: Any, **kwargs: Any) -> Any:
        with request_blocks(atomic_view, request):
            return view(request, *args, **kwargs)

    async def async_view(request: Any, *args: Any, **kwargs: Any) -> Any:
        call = partial(view, request, *args, **kwargs)
        if getattr(request, "resolver_match", None) and atomic_request_aliases(atomic_view):
            return await in_own_thread(request, partial(_run_async, atomic_view, request, call))
        return await call()

    atomic_view = wraps(view)(async_view if iscoroutinefunction(view) else sync_view)
    take_over_atomic_requests(atomic_view)
    return atomic_view


def _run_async(view: Callable[..., Any], request: Any, call: Callable[[], Any]) -> Any:
    with request_blocks(view, request):
        blocks = list(request._idempotency_blocks.values())
        response = run_handler(call)
        # adrf handles an error on the loop, from where it cannot reach these.
        if getattr(response, "exception", False):
            for block in blocks:
                block.rollback()
        return response


@contextmanager
def request_blocks(view: Callable[..., Any], request: Any) -> Iterator[None]:
    """Open the transactions that Django would, for a view that has taken them over.

    Django opens none around a view that is called directly, so there they are left unbegun.
    """
    aliases = atomic_request_aliases(view)
    if not aliases:
        yield
        return
    request._idempotency_blocks = blocks = {alias: Block(alias) for alias in aliases}
    try:
        with ExitStack() as stack:
            for block in reversed(blocks.values()):
                stack.push(block)
                if getattr(request, "resolver_match", None):
                    block.begin()
            yield
    finally:
        request.__dict__.pop("_idempotency_blocks", None)


@contextmanager
def adopted_request_blocks(request: Any, is_ours: Callable[[Any], bool]) -> Iterator[None]:
    """The transactions that Django has opened around a view which could not take them over.

    Django will end what it began, so each that the core has ended is begun again.
    """
    routed = getattr(request.resolver_match, "func", None)
    aliases = atomic_request_aliases(routed)
    if not (aliases and isinstance(request, WSGIRequest | ASGIRequest) and is_ours(routed)):
        yield
        return
    blocks = {alias: block for alias in aliases if (block := Block.adopt(alias))}
    vars(request)["_idempotency_blocks"] = blocks
    with ExitStack() as stack:
        for block in blocks.values():
            stack.callback(block.begin)
        yield


def take_request_blocks(request: Any, find_policy: Callable[[], Policy | None]) -> dict[str, Block]:
    """They go to the view that they were opened for, and to no view that it calls.

    A direct call gets them only for a key's sake: a refusal would doom its caller's own.
    """
    blocks = request.__dict__.pop("_idempotency_blocks", {})
    if blocks and not request.resolver_match:
        if (policy := find_policy()) is None or policy._leaves_alone(request):
            return {}
        for block in reversed(blocks.values()):
            block.begin()
    return blocks


def atomic_request_aliases(view: Any) -> list[str]:
    """The aliases on which the project wants a transaction around this view."""
    exempt = tuple(getattr(view, "_non_atomic_requests", ()))
    return [
        alias
        for alias, options in connections.settings.items()
        if options["ATOMIC_REQUESTS"] and alias not in exempt
    ]


class _EveryAlias(set[str]):
    """Tells Django to skip every alias, and still collects the user's own exemptions."""

    def __contains__(self, alias: object) -> bool:
        return True


def has_taken_over(view: Any) -> bool:
    return isinstance(getattr(view, "_non_atomic_requests", None), _EveryAlias)


def take_over_atomic_requests(view: Any) -> None:
    view._non_atomic_requests = _EveryAlias(getattr(view, "_non_atomic_requests", ()))
