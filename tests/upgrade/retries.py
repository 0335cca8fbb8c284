"""What a retry is due in each state."""

from .project import STEPS, result_of, send

REPLAYED = {"completed", "client_error", "hook_failed", "reconciled", "late_result"}
GONE = {"erased", "user_erased", "not_stored"}
FREE = {"expired", "released", "late_success"}
RUNNING = {"running", "charge_running"}
BLOCKED = {"abandoned", "indeterminate", "stranded", "mail_failed", "overdue"}
# The steps that an interrupted operation has yet to run.
INTERRUPTED = {
    "order_failed": ["order", "charge", "mail"],
    "charge_failed": ["charge", "mail"],
    "charge_killed": ["charge", "mail"],
    "mail_reconciled": [],
    "end_failed": [],
}
_REFUSALS = {
    **dict.fromkeys(GONE, "response_gone"),
    **dict.fromkeys(RUNNING, "in_progress"),
    **dict.fromkeys(BLOCKED, "indeterminate"),
}


def assert_replays(case, answer):
    retry = send(case)
    assert (retry.outcome, retry.answer) == ("replayed", answer), case


def assert_replays_with(case, parts):
    retry = send(case)
    assert retry.outcome == "replayed", case
    assert {name: retry.answer[name] for name in parts} == parts, case


def assert_resumes(case, steps_left):
    retry = send(case)
    assert (retry.outcome, retry.steps_run) == ("ran", steps_left), case
    assert retry.step_results == {name: result_of(name) for name in STEPS}, case
    assert retry.downstream_key == case.downstream_key, case
    for name in retry.step_keys.keys() & case.step_keys.keys():
        assert retry.step_keys[name] == case.step_keys[name], case
    assert_replays(case, retry.answer)


def assert_runs_anew(case):
    retry = send(case)
    steps = list(STEPS) if "resumable" in case.target else []
    assert (retry.outcome, retry.steps_run) == ("ran", steps), case
    # Where a digest has changed, nothing of the old one is left after an expiry or a rollback.
    is_traceable = case.state != "expired" and case.target != "receipt"
    if is_traceable or case.target.startswith(("once", "mucanda")):
        assert retry.downstream_key == case.downstream_key, case
    assert_replays(case, retry.answer)


def assert_gets_its_due(case, state=None):
    state = state or case.state
    if state in REPLAYED:
        assert_replays(case, case.replay or case.answer)
    elif state in INTERRUPTED:
        assert_resumes(case, INTERRUPTED[state])
    elif state in FREE:
        assert_runs_anew(case)
    elif case.target.startswith("webhook") and state == "erased":  # Its sender is spared a 410.
        assert_replays_with(case, {"status": 201, "body": ""})
    else:
        assert send(case).outcome == _REFUSALS[state], case
