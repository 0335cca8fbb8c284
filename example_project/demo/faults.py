"""Breaks a request when its X-Demo-Fault header asks for it. Only the demo's server does this.

Run as a program, it is a worker that is killed as it charges a card.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock

from django.core.management import execute_from_command_line
from django.db import connection

from example_project.ledger import provider

_WsgiApp = Callable[[dict[str, Any], Any], Any]


def with_faults(application: _WsgiApp) -> _WsgiApp:
    def faulty(environ: dict[str, Any], start_response: Any) -> Any:
        fault = environ.get("HTTP_X_DEMO_FAULT")
        if fault == "lose-response":
            application(environ, lambda *args: None).close()
            raise ConnectionAbortedError  # The server then hangs up without a word.
        with ExitStack() as stack:
            if fault == "die-mid-transfer":
                stack.enter_context(connection.execute_wrapper(_die_after_debit))
            elif fault == "die-after-commit":
                commit = _dying_after(connection.commit)
                stack.enter_context(mock.patch.object(connection, "commit", commit))
            elif fault in ("provider-pays-then-times-out", "provider-times-out"):
                pay = _timing_out(provider.pay, pays=fault != "provider-times-out")
                stack.enter_context(mock.patch.object(provider, "pay", pay))
            return application(environ, start_response)

    return faulty


def _die_after_debit(execute: Any, sql: str, *args: Any) -> Any:
    result = execute(sql, *args)
    if sql.startswith("UPDATE") and "ledger_account" in sql:
        os.kill(os.getpid(), 9)
    return result


def _dying_after(function: Callable[..., object]) -> Callable[..., None]:
    def die(**details: Any) -> None:
        function(**details)
        os.kill(os.getpid(), 9)

    return die


def _timing_out(pay: Callable[..., str], *, pays: bool) -> Callable[..., str]:
    def time_out(**payment: Any) -> str:
        if pays:
            pay(**payment)
        raise TimeoutError("The provider did not answer.")

    return time_out


if __name__ == "__main__":
    with mock.patch.object(provider, "charge", _dying_after(provider.charge)):
        execute_from_command_line(["manage.py", "idempotency_worker", "--once"])
