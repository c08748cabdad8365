import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
import tomllib
from pathlib import Path

import psutil
import pytest

from orchestrator.pool import access

ROOT = Path(__file__).parents[2]
JOB_VARIABLES = ("TASKQUEUE_INSIDE", "TASKQUEUE_TASK_ID", "TASKQUEUE_DEVICE_POOL", "TASK_DEVICE")


class Host:
    """A machine of the test's own: a state folder, a working folder, and processes to clean up."""

    orchestrator = (sys.executable, "-m", "orchestrator")

    def __init__(self, folder):
        self.folder = folder
        self.state = folder / "state"
        self.started = []
        (folder / "bin").mkdir()
        scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
        module, function = scripts["task-submit"].split(":")
        script = folder / "bin/task-submit"
        script.write_text(
            f"#!{sys.executable}\nfrom {module} import {function}\nraise SystemExit({function}())\n"
        )
        script.chmod(0o755)
        self.env = {name: value for name, value in os.environ.items() if name not in JOB_VARIABLES}
        self.env.pop("AVAILABLE_DEVICES", None)
        self.env |= {
            "PATH": f"{folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "TASK_SUBMIT_DIR": str(self.state),
        }

    def start(self, *command, env=None, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        options = {"cwd": self.folder, "text": True} | pipes | options
        process = subprocess.Popen(list(map(str, command)), env=self.env | (env or {}), **options)
        self.started.append(process)
        return process

    def run(self, *command, **options):
        process = self.start(*command, **options)
        stdout, stderr = process.communicate(timeout=120)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def submit(self, *arguments, **options):
        return self.run("task-submit", *arguments, **options)

    def detach(self, *arguments):
        result = self.submit(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def hold(self, ids):
        """A job that has these devices until it is killed."""
        job = self.detach("--device", ids, "sleep 600")
        self.until(lambda: self.status(job) == "running")
        return job

    def start_pool(self, *arguments, **options):
        pool = self.start(*self.orchestrator, "pool", *arguments, stderr=None, **options)
        announcement = pool.stdout.readline()
        assert announcement.startswith("serving device"), announcement
        pool.address = announcement.split()[-1]
        return pool

    def status(self, job):
        return self.submit("--status", job).stdout.strip()

    def pid_in(self, name):
        """The process id that a job writes to this file."""
        path = self.folder / name
        self.until(lambda: path.exists() and path.read_text().endswith("\n"))
        return int(path.read_text())

    @staticmethod
    def until(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)
        return value

    @staticmethod
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    def close(self):
        for process in self.started:
            process.terminate()
        for process in self.started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            for pipe in filter(None, (process.stdout, process.stderr)):
                pipe.close()
        if self.state.exists():
            for job in self.submit("--find", "").stdout.split():
                self.submit("--kill", job)
        shutil.rmtree(self.folder)


def new_host():
    # Not under pytest's own folder: a socket's path is limited to 107 bytes.
    host = Host(Path(tempfile.mkdtemp(prefix="ringside-test-")))
    yield host
    host.close()


host = pytest.fixture(new_host, name="host")
module_host = pytest.fixture(new_host, name="module_host", scope="module")


@pytest.fixture(scope="module")
def address(module_host):
    return module_host.start_pool("--device", "2-3").address


@pytest.fixture(scope="module")
def network(module_host):
    """The address and keys of a pool on TCP."""
    keys = module_host.folder / "keys[1]"  # a name that a glob would misread
    access.make_keys(keys)
    listen = ("--listen", "tcp://127.0.0.1:*", "--keys", keys)
    return module_host.start_pool("--device", "4", "--spares", "1", *listen).address, keys


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text, name="program.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write
