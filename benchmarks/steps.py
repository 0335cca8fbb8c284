"""An operation of four steps that each insert a row, beside the same workflow on DBOS."""

from functools import partial

from dbos import DBOS, SetWorkflowID

from django_idempotency import current, once
from tests.app.models import Entry

from .counting import count_sql
from .harness import interleaved_medians, new_key, print_table

STEPS, BATCH = 4, 5


def insert(amount):
    return Entry.objects.create(amount=amount).pk


@once("benchmark", key=lambda key, mode: key, mode="resumable")
def operation(key, mode):
    return [current().step(f"step-{n}", insert, n, mode=mode) for n in range(STEPS)]


def launch_dbos(postgres):
    DBOS(config={"name": "benchmark", "system_database_url": postgres.url, "log_level": "ERROR"})
    step = DBOS.step()(insert)

    @DBOS.workflow()
    def workflow():
        return [step(n) for n in range(STEPS)]

    def run(key):
        with SetWorkflowID(key):
            return workflow()

    DBOS.launch()
    return run


def measure(postgres, rounds):
    runs = {
        "DBOS 3.9.0": launch_dbos(postgres),
        "Receipt steps": partial(operation, mode="receipt"),
        "Resumable steps": partial(operation, mode="resumable"),
        "Reservation steps": partial(operation, mode="reservation"),
    }
    cases = {label: lambda run=run: partial(run, new_key()) for label, run in runs.items()}
    for label, case in cases.items():
        before, run = Entry.objects.count(), case()
        assert run() == run(), f"{label} does not replay"
        assert Entry.objects.count() == before + STEPS
    seconds, sql = interleaved_medians(cases, rounds, BATCH), count_sql(postgres, cases)
    DBOS.destroy()
    base = seconds["DBOS 3.9.0"]
    print_table(
        f"{STEPS} steps: ratios to DBOS's {base * 1000:.2f} ms, {rounds * BATCH} each.",
        ["", "Time", "SQL"],
        [[name, f"{seconds[name] / base:.2f}", "{} / {}".format(*sql[name])] for name in cases],
    )
