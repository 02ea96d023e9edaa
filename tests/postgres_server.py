"""A real PostgreSQL server with pgvector on the loopback, which a test may kill and start again."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import psycopg

PASSWORD = "s3cret-of-tests"
_PATIENCE = 120  # seconds


def why_unavailable():
    """None if the PATH has PostgreSQL with pgvector."""
    if not all(map(shutil.which, ("initdb", "postgres", "pg_config"))):
        return "PostgreSQL is not on the PATH; the README says how to install it"
    shared = subprocess.run(["pg_config", "--sharedir"], capture_output=True, text=True, check=True).stdout.strip()
    return None if Path(shared, "extension", "vector.control").is_file() else "this PostgreSQL lacks pgvector"


class PostgresServer:
    """`url` names the database `postgres`, as its superuser. `settings` are those of postgresql.conf."""

    def __init__(self, folder=None, **settings):
        """A given `folder` is kept, and reused if it holds a server's data."""
        self._is_temporary = folder is None
        # Not under pytest's own folder, which only its owner may enter.
        self.folder = Path(folder or tempfile.mkdtemp(prefix="tern-postgres-"))
        self.folder.mkdir(exist_ok=True)
        self._account = {"cwd": self.folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self._account |= {"user": "nobody", "extra_groups": []}
            shutil.chown(self.folder, "nobody")
        if not (self.folder / "data").exists():
            self._initialize()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = self.url_of("postgres")
        self._settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""} | settings
        self._process = None
        self._database_numbers = count()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.start()  # which frees the shared memory of one that was killed
        self.stop()
        if self._is_temporary:
            shutil.rmtree(self.folder)

    def url_of(self, database, user="tern", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """The URL of an empty database, in which pgvector has not been created."""
        name = f"test_{next(self._database_numbers)}"
        self._execute(f"CREATE DATABASE {name}")
        return self.url_of(name)

    def drop_database(self, url):
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def start(self):
        """Returns once it answers. Does nothing if it is running."""
        if self._process is not None:
            return
        options = [f"--{name}={value}" for name, value in self._settings.items()]
        log = self.folder / "server.log"
        with log.open("ab") as stream:
            self._process = subprocess.Popen(["postgres", "-D", "data", *options], stderr=stream, **self._account)

        def is_up():
            assert self._process.poll() is None, log.read_text(errors="replace")[-2000:]
            return psycopg.pq.PGconn.ping(self.url.encode()) == psycopg.pq.Ping.OK

        wait_until(is_up)

    def stop(self):
        """A fast shutdown, which ends all connections."""
        self._process.send_signal(signal.SIGINT)
        self._process.wait(_PATIENCE)
        self._process = None

    def kill(self):
        """SIGKILL for each of its processes."""
        parent = psutil.Process(self._process.pid)
        parent.suspend()  # or it would start new children
        wait_until(lambda: parent.status() == psutil.STATUS_STOPPED)
        children = parent.children()
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        wait_until(lambda: all(child.status() == psutil.STATUS_ZOMBIE for child in children))
        self._process.kill()
        self._process.wait()
        self._process = None

    def _execute(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement)

    def _initialize(self):
        (self.folder / "password").write_text(PASSWORD)
        (self.folder / "password").chmod(0o644)
        options = ["--username=tern", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-sync"]
        # A collation in which "a" < "B", as most servers have and tern's filters must not follow.
        options += ["--locale=C", "--locale-provider=icu", "--icu-locale=en"]
        done = subprocess.run(["initdb", "-D", "data", *options], capture_output=True, text=True, **self._account)
        assert done.returncode == 0, done.stderr


def wait_until(condition):
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
