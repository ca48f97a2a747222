"""A throwaway PostgreSQL server on loopback."""

import os
import selectors
import shutil
import socket
import subprocess
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import sqlalchemy as sa

from .processes import need, until

PASSWORD = "correct-horse-battery"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class PostgresDatabase:
    def __init__(self, port, name):
        self.port = port
        self.url = f"postgresql://longrun:{PASSWORD}@127.0.0.1:{port}/{name}"

    def execute(self, sql):
        engine = sa.create_engine(self.url.replace("://", "+psycopg://"), poolclass=sa.NullPool)
        with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
            result = connection.exec_driver_sql(sql)
            return result.all() if result.returns_rows else None


class Postgres(PostgresDatabase):
    """A server, and its first database."""

    @staticmethod
    def search_path():
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        return os.pathsep.join([os.environ["PATH"], *map(str, debian)])

    def __init__(self, initdb, primary=None, fsync=True):
        """With a `primary`, it is a streaming standby of that server."""
        super().__init__(free_port(), "postgres")
        self.primary = primary
        self.fsync = fsync
        self.programs = Path(initdb).resolve().parent
        self.user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="longrun-pg-"))
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        if self.primary:
            self._run("pg_basebackup", "-d", self.primary.url, "-R", "-N", "-c", "fast")
        else:
            self._create()
        self.start()
        return self

    def _create(self):
        self._run(
            "initdb",
            "-U",
            "longrun",
            "--pwfile=password",
            "-A",
            "scram-sha-256",
            "-N",
            "-E",
            "UTF8",
        )

    def __exit__(self, *error):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync={self.fsync}"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "fast")

    def promote(self):
        self._run("pg_ctl", "promote", "-w")

    def start_as_standby_of(self, primary):
        (self.folder / "data" / "standby.signal").touch()
        with (self.folder / "data" / "postgresql.auto.conf").open("a") as settings:
            settings.write(f"primary_conninfo = '{primary.url}'\n")
        self.start()

    @contextmanager
    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        try:
            yield PostgresDatabase(self.port, name)
        finally:
            self.execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _run(self, program, *args):
        command = [self.programs / program, "-D", "data", *args]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)


def new_server(primary=None):
    return Postgres(need("initdb", Postgres.search_path()), primary, fsync=False)


class Address:
    """A port that forwards to `server`. As with DNS, a move leaves open connections as they are."""

    def __init__(self, server):
        self.server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = server.url.replace(f":{server.port}/", f":{self.port}/")

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._forward, args=[client], daemon=True).start()

    def _forward(self, client):
        target = ("127.0.0.1", self.server.port)
        with client, suppress(OSError), socket.create_connection(target) as server:
            other = {client: server, server: client}
            with selectors.DefaultSelector() as selector:
                for each in other:
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    selector.register(each, selectors.EVENT_READ)
                while data := (ready := selector.select()[0][0].fileobj).recv(65536):
                    other[ready].sendall(data)


@contextmanager
def pgbouncer(postgres, server_port=None, mode="session"):
    """Gives the URL of a pooler in front of the server, or of another port that leads to it."""
    port, folder = free_port(), postgres.folder
    (folder / "users").write_text(f'"longrun" "{PASSWORD}"\n')
    (folder / "pooler.ini").write_text(
        f"[databases]\n* = host=127.0.0.1 port={server_port or postgres.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"pool_mode = {mode}\nauth_type = scram-sha-256\nauth_file = users\nlogfile = pooler.log\n"
        "server_login_retry = 0.5\n"
    )
    program = need("pgbouncer", f"{os.environ['PATH']}:/usr/sbin")
    with subprocess.Popen([program, "-q", "pooler.ini"], cwd=folder, user=postgres.user) as pooler:
        try:
            log = folder / "pooler.log"
            until(lambda: log.exists() and "process up" in log.read_text())
            yield postgres.url.replace(f":{postgres.port}/", f":{port}/")
        finally:
            pooler.kill()
