"""A record of every state under every preset."""

from typing import NamedTuple
from uuid import uuid4

from .project import PRESETS, Answer

# What a retry gets in each state.
_EITHER_MODE = {"completed": "replayed", "erased": "response_gone", "expired": "ran"}
RETRIES = {
    "receipt": {**_EITHER_MODE, "hook_failed": "replayed"},
    "reservation": {
        **_EITHER_MODE,
        "client_error": "replayed",
        "running": "in_progress",
        "abandoned": "indeterminate",
        "indeterminate": "indeterminate",
        "reconciled": "replayed",
        "released": "ran",
    },
}
_ENDINGS = {
    "client_error": "client_error",
    "hook_failed": "failing_hook",
    **dict.fromkeys(("indeterminate", "reconciled", "released"), "exception"),
}


class Written(NamedTuple):
    preset: str
    state: str
    key: str
    first_answer: Answer | None

    @property
    def path(self):
        return f"/{self.preset}/"

    @property
    def due_to_a_retry(self):
        return RETRIES[PRESETS[self.preset].mode][self.state]


def write_every_state(project):
    return [
        write(project, preset, state)
        for preset, policy in PRESETS.items()
        for state in RETRIES[policy.mode]
        if policy.retention or state != "expired"
    ]


def write(project, preset, state):
    path, key = f"/{preset}/", str(uuid4())
    if state in ("running", "abandoned"):
        answer = project.send_and_die(path, key)
    else:
        answer = project.send(path, key, headers={"X-Ending": _ENDINGS.get(state, "")})
    match state:
        case "abandoned" | "expired":
            project.let_time_pass(key, days=365)
        case "erased":
            project.erase(key)
        case "reconciled":
            project.complete(key)
        case "released":
            project.release(key)
    return Written(preset, state, key, answer)


def keys_in(records, *states):
    return {record.key for record in records if record.state in states}
