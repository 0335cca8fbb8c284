"""Throwaway servers on loopback, each in its own folder and ended through its own process."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

try:
    import psycopg
except ImportError:
    import psycopg2 as psycopg

ROOT = Path(__file__).parents[2]
IN_CI = os.environ.get("CI", "").lower() in ("true", "1")
_IS_ROOT = os.geteuid() == 0


class NotInstalled(Exception):
    pass


def _programs_named(name):
    # Debian keeps servers off a user's PATH.
    folders = [*sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    for folder in [*os.get_exec_path(), *folders]:
        if found := shutil.which(name, path=folder):
            yield found


def find_program(name):
    for found in _programs_named(name):
        return found
    raise NotInstalled(f"{name} is not installed")


def _find_mysqld():
    # MariaDB installs its own server under the same name.
    for found in _programs_named("mysqld"):
        if "MariaDB" not in subprocess.check_output([found, "--version"], text=True):
            return found
    raise NotInstalled("MySQL's mysqld is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, what, seconds=60):
    """For state in another program, which offers nothing to wait on."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Gave up waiting for {what}.")
        time.sleep(0.02)
    return result


class Server:
    stop_signal = signal.SIGTERM
    # Database servers refuse to run as root.
    user = "nobody" if _IS_ROOT else None
    environment = None
    cwd = None
    process_group = None

    def __init__(self):
        self.port = free_port()
        self.process = None

    def prepare(self):
        pass

    def command(self):
        raise NotImplementedError

    def is_ready(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def run(self, *command):
        result = subprocess.run(
            command, user=self.user, cwd=self.folder, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [str(part) for part in self.command()],
                user=self.user,
                cwd=self.cwd or self.folder,
                env=self.environment,
                process_group=self.process_group,
                stdout=log,
                stderr=log,
            )
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), type(self).__name__)
        assert self.process.poll() is None, self.log

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.stop_signal)
            self.process.wait(60)

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    @contextmanager
    def frozen(self):
        """Its port still takes connections, and nothing answers them."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="idempotency-server-"))
        try:
            if self.user:
                shutil.chown(self.folder, self.user)
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exc_info):
        self.stop()
        shutil.rmtree(self.folder)


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # Immediate mode: no checkpoint, and recovery at the next start.

    def __init__(self, *, durable=False, copy_of=None, standby_of=None):
        super().__init__()
        self.programs = Path(find_program("initdb")).resolve().parent
        self.original, self.is_standby = copy_of or standby_of, bool(standby_of)
        self.fsync = "on" if durable else "off"

    @property
    def url(self):
        return f"postgres://postgres@127.0.0.1:{self.port}/postgres"

    def prepare(self):
        if self.original:
            options = ["-Ddata", "-cfast", "--no-sync", *(["-R"] if self.is_standby else [])]
            self.run(self.programs / "pg_basebackup", "-d", self.original.url, *options)
        else:
            options = ["-Upostgres", "-Atrust", "-EUTF8", "--no-locale", "--no-sync"]
            self.run(self.programs / "initdb", *options, "data")

    def command(self):
        address = ["-h", "127.0.0.1", "-p", self.port, "-k", ""]
        return [self.programs / "postgres", "-D", "data", *address, f"--fsync={self.fsync}"]

    def is_ready(self):
        with suppress(psycopg.OperationalError):
            return self.query("SELECT 1")

    @contextmanager
    def cursor(self, database="postgres"):
        with closing(psycopg.connect(self.url, dbname=database)) as connection:
            connection.autocommit = True
            yield connection.cursor()

    def query(self, sql, params=None, *, database="postgres"):
        with self.cursor(database) as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall() if cursor.description else None


class _MySQLFamily(Server):
    @property
    def url(self):
        return f"mysql://root@127.0.0.1:{self.port}/mysql"

    @property
    def storage_options(self):
        return ["--no-defaults", f"--datadir={self.folder}/data"]

    @property
    def options(self):
        return [
            *self.storage_options,
            *("--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"),
            *("--character-set-server=utf8mb4", "--innodb-flush-log-at-trx-commit=0"),
            # Not UTC, so that reading the wrong clock fails a test.
            "--default-time-zone=-03:00",
        ]


class MariaDB(_MySQLFamily):
    def __init__(self):
        super().__init__()
        self.program = find_program("mariadbd")

    def prepare(self):
        install = find_program("mariadb-install-db")
        self.run(install, *self.storage_options, "--auth-root-authentication-method=normal")

    def command(self):
        return [self.program, *self.options, "--debug-no-sync"]


class MySQL(_MySQLFamily):
    stop_signal = signal.SIGKILL  # Its orderly shutdown takes seconds, to save what we discard.

    def __init__(self):
        super().__init__()
        self.program = _find_mysqld()

    def prepare(self):
        self.run(self.program, *self.storage_options, "--initialize-insecure")

    def command(self):
        economies = ["--skip-log-bin", "--innodb-doublewrite=OFF", "--innodb-flush-method=nosync"]
        return [self.program, *self.options, "--mysqlx=OFF", *economies]


class PgBouncer(Server):
    def __init__(self, postgres, pool_size):
        super().__init__()
        self.program = find_program("pgbouncer")
        self.configuration = f"""
            [databases]
            * = host=127.0.0.1 port={postgres.port} user=postgres
            [pgbouncer]
            listen_addr = 127.0.0.1
            listen_port = {self.port}
            unix_socket_dir =
            auth_type = any
            pool_mode = transaction
            default_pool_size = {pool_size}
        """

    def command(self):
        lines = [line.strip() for line in self.configuration.splitlines()]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines))
        return [self.program, "pgbouncer.ini"]


class Redis(Server):
    def command(self):
        return [find_program("redis-server"), "--bind", "127.0.0.1", "--port", self.port]


class AppServer(Server):
    user = None
    cwd = ROOT

    def __init__(self, application, environment, *options):
        super().__init__()
        self.application = application
        self.environment = {**os.environ, **environment}
        self.options = options
        self.url = f"http://127.0.0.1:{self.port}"


class Gunicorn(AppServer):
    stop_signal = signal.SIGINT

    def command(self):
        # Preloaded, so that a killed worker is replaced at the price of a fork.
        options = [f"--bind=127.0.0.1:{self.port}", "--preload", "--graceful-timeout=1"]
        options += ["--no-control-socket", *self.options]
        return [sys.executable, "-m", "gunicorn", *options, self.application]


class Uvicorn(AppServer):
    def command(self):
        options = ["--host=127.0.0.1", f"--port={self.port}", *self.options]
        return [sys.executable, "-m", "uvicorn", *options, self.application]
