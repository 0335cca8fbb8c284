"""The same work as a queued call, as a task of procrastinate, and as a job of PgQueuer."""

import asyncio
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import django

THREADS = 8


def work(seconds):
    """One insert, which says when it began."""
    from tests.app.models import Entry

    began = time.time()
    if seconds:
        time.sleep(seconds)
    Entry.objects.create(owner=repr(began))


def procrastinate_app():
    import procrastinate

    connector = procrastinate.PsycopgConnector(conninfo=os.environ["DATABASE_URL"])
    app = procrastinate.App(connector=connector)
    app.task(name="work")(work)
    return app


async def run_procrastinate():
    app = procrastinate_app()
    async with app.open_async():
        await app.run_worker_async(concurrency=THREADS)


async def run_pgqueuer():
    import asyncpg
    from pgqueuer import PgQueuer

    queuer = PgQueuer.from_asyncpg_connection(await asyncpg.connect(os.environ["DATABASE_URL"]))

    @queuer.entrypoint("work")
    async def on_a_thread(job):
        await asyncio.to_thread(work, float(job.payload))

    await queuer.run(max_concurrent_tasks=4 * THREADS)


async def main(peer):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    await {"procrastinate": run_procrastinate, "pgqueuer": run_pgqueuer}[peer]()


if __name__ == "__main__":
    django.setup()
    asyncio.run(main(sys.argv[1]))
