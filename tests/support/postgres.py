"""A throwaway PostgreSQL server on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import sqlalchemy as sa

PASSWORD = "correct-horse-battery"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Postgres:
    @staticmethod
    def search_path():
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        return os.pathsep.join([os.environ["PATH"], *map(str, debian)])

    def __init__(self, initdb):
        self.programs = Path(initdb).resolve().parent
        self.port = free_port()
        self.url = f"postgresql://longrun:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="longrun-pg-"))
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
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
        self.start()
        return self

    def __exit__(self, *error):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.stop()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._run("pg_ctl", "start", "-w", "-l", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "-w", "-m", "fast")

    def execute(self, sql):
        engine = sa.create_engine(self.url.replace("://", "+psycopg://"), poolclass=sa.NullPool)
        with engine.begin() as connection:
            connection.exec_driver_sql(sql)

    def _run(self, program, *args):
        command = [self.programs / program, "-D", "data", *args]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)
