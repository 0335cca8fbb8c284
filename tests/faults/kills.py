"""SIGKILL at a numbered moment: before each statement, and on both sides of each commit."""

import os
import signal
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from unittest import mock

from django.db import connections


def _die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def dying_at(moment, *, moments=None, die=_die):
    moments = moments or count()

    def may_die():
        if next(moments) == moment:
            die()

    def execute(run, sql, params, many, context):
        may_die()
        result = run(sql, params, many, context)
        # Outside a transaction, a write is its own commit.
        if context["connection"].get_autocommit() and not sql.lstrip().startswith("SELECT"):
            may_die()
        return result

    def commit(run):
        may_die()
        run()
        may_die()

    with ExitStack() as stack:
        for each in connections.all():
            stack.enter_context(each.execute_wrapper(execute))
            stack.enter_context(mock.patch.object(each, "commit", partial(commit, each.commit)))
        yield
