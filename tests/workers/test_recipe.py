"""`once` under a project's own Celery task, as the manual has it."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.any_database]


@pytest.fixture(scope="module")
def shared_project(new_project, redis):
    with (
        new_project(CELERY_BROKER_URL=f"redis://127.0.0.1:{redis.port}/1") as project,
        project.celery(application="tests.workers.recipe"),
    ):
        yield project


@pytest.mark.parametrize(
    ("mode", "mishap", "moment", "limits"),
    [
        ("receipt", "die", "before_commit", {}),
        ("receipt", "die", "after_commit", {}),
        ("receipt", "hang", "before_commit", {"soft_time_limit": 1}),
        ("receipt", "hang", "before_commit", {"time_limit": 1}),
        ("receipt", "decline", "before_write", {}),
        ("reservation", "decline", "before_write", {}),
    ],
)
def test_it_pays_once_and_is_replaced_by_the_next_task(project, mode, mishap, moment, limits):
    met = project.plan(mishap, moment)
    result = project.web("apply", mode, 1, module="recipe", **limits)
    ((payment_id, amount),) = project.query("SELECT id, amount FROM workers_payment")
    assert (met.exists(), result, amount) == (True, f"statement {payment_id}", 70)
