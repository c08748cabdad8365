"""Real Dask schedulers and pools on loopback, and the commands of the Docker set-up."""

import concurrent.futures
import json
import os
import re
import shutil
import signal
import socket
from pathlib import Path

import distributed
import pytest

from orchestrator.cluster import _connection, map_cases
from orchestrator.pool import PoolError, access

ROOT = Path(__file__).parents[2]

# Notes each start. A "stall" waits until the file `go` exists.
PROGRAM = """
import os, sys, time
def main(dev):
    folder, name = sys.argv[1:]
    with open(f"{folder}/starts", "a") as file:
        print(name, os.getpid(), os.environ["TASK_SUBMIT_DIR"], file=file)
    while name.startswith("stall") and not os.path.exists(f"{folder}/go"):
        time.sleep(0.01)
    open("answer", "w").write(name.upper())
    assert name != "bad"
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def compose_services(host, **variables):
    compose = shutil.which("docker-compose", path=f"{ROOT}/.venv/compose/bin:{os.environ['PATH']}")
    if compose is None:
        pytest.skip("needs docker-compose, which `make test` installs if there is a micromamba")
    file = ROOT / "docker/compose.yaml"
    result = host.run(compose, "-f", file, "config", "--format", "json", env=variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


def image_command(instruction):
    """The JSON form of the Dockerfile's HEALTHCHECK or CMD."""
    text = (ROOT / "docker/Dockerfile").read_text().replace("\\\n", "")
    return json.loads(re.search(rf"^{instruction} .*?(\[.*\])$", text, re.M)[1])


def test_compose_publishes_only_on_loopback_and_lets_pools_scale(host):
    services = compose_services(host)
    assert set(services) == {"keys", "scheduler", "pool", "client"}
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert not {"ports", "container_name", "network_mode"} & set(services["pool"])
    dockerfile = (ROOT / "docker/Dockerfile").read_text()
    assert re.findall(r"^USER (\S+)", dockerfile, re.M) == ["ringside"]
    for sources in re.findall(r"^COPY (.*) \S+$", dockerfile, re.M):
        assert all((ROOT / source).exists() for source in sources.split())


def test_the_images_own_command_passes_its_health_check(host):
    assert host.run(*image_command("HEALTHCHECK")).returncode == 1
    host.start(*image_command("CMD"))
    host.until(lambda: host.run(*image_command("HEALTHCHECK")).returncode == 0)


def test_each_services_command_works(host):
    ports = {"SCHEDULER_PORT": str(free_port()), "SCHEDULER_HTTP_PORT": str(free_port())}
    services = compose_services(host, SCHEDULER_HOST="127.0.0.1", **ports)
    assert host.run(*services["keys"]["command"]).returncode == 0
    scheduler_check = services["scheduler"]["healthcheck"]["test"][1:]
    assert host.run(*scheduler_check).returncode == 1
    host.start(*services["scheduler"]["command"])
    host.until(lambda: host.run(*scheduler_check).returncode == 0)
    host.start(*services["pool"]["command"])
    host.until(lambda: host.run(*image_command("HEALTHCHECK")).returncode == 0)
    result = host.run(*services["client"]["command"])
    assert result.returncode == 0, result.stderr
    assert "4 of 4 cases passed" in result.stdout


class Cluster:
    def __init__(self, host):
        self.host, self.keys, self.pools = host, host.folder / "keys", {}
        access.make_keys(self.keys)
        port, pem = free_port(), self.keys / "dask.pem"
        self.address = f"tls://127.0.0.1:{port}"
        self.scheduler = host.start(
            *("dask", "scheduler", "--host=127.0.0.1", f"--port={port}", "--protocol=tls"),
            *(f"--tls-{part}={pem}" for part in ("ca-file", "cert", "key")),
            *("--no-dashboard", "--dashboard-address=127.0.0.1:0"),
            stderr=None,
        )
        (host.folder / "program.py").write_text(PROGRAM)

    def fill(self):
        """Have two pools of one device each, as if on two hosts."""
        while sum(pool.poll() is None for pool in self.pools.values()) < 2:
            state = str(self.host.folder / f"host{len(self.pools)}")
            options = ["--join", self.address, "--keys", self.keys, "--device", "0"]
            self.pools[state] = self.host.start_pool(*options, env={"TASK_SUBMIT_DIR": state})

    def map(self, folder, names, **options):
        options = {"scheduler": self.address, "keys": self.keys} | options
        cases = [[folder, name] for name in names]
        return map_cases(self.host.folder / "program.py", cases, **options)

    def kill(self, state):
        self.pools[state].kill()
        self.pools[state].wait()


@pytest.fixture(scope="module")
def shared_cluster(module_host):
    return Cluster(module_host)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.fill()
    return shared_cluster


def starts(folder):
    path = folder / "starts"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def test_cases_run_once_each_on_both_workers(cluster, tmp_path):
    names = ["a", "b", "bad", "d", "e", "a"]
    results = cluster.map(tmp_path, names)
    assert [result.files["answer"].decode() for result in results] == [n.upper() for n in names]
    assert [result.status for result in results] == [0, 0, 1, 0, 0, 0]
    assert results[2].error.kind == "exception"
    assert sorted(name for name, _, _ in starts(tmp_path)) == sorted(names)
    assert len({state for _, _, state in starts(tmp_path)}) == 2
    assert cluster.map(tmp_path, []) == []


def test_cases_with_large_files_spread_too(cluster, tmp_path):
    (tmp_path / "data").write_bytes(bytes(2 << 20))
    with concurrent.futures.ThreadPoolExecutor() as threads:
        sweep = threads.submit(cluster.map, tmp_path, ["stall"] * 4, files=[tmp_path / "data"])
        try:
            cluster.host.until(lambda: len(starts(tmp_path)) == 2)
        finally:
            (tmp_path / "go").touch()
        assert [(result.status, result.attempts) for result in sweep.result(60)] == [(0, 1)] * 4


def test_a_sweep_that_cannot_run_is_an_error(cluster, tmp_path):
    with pytest.raises(PoolError, match=r"no pool with 2 or more devices.*raise `timeout`"):
        cluster.map(tmp_path, ["a"], device_num=2, timeout=0.1)
    with pytest.raises(PoolError, match="TLS is the default"):
        cluster.map(tmp_path, ["a"], scheduler=cluster.address.replace("tls", "tcp"))
    access.make_keys(tmp_path / "strangers")
    with pytest.raises(PoolError, match="scheduler"):
        cluster.map(tmp_path, ["a"], keys=tmp_path / "strangers")
    assert starts(tmp_path) == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_sweep_frees_its_devices_and_keeps_what_had_ended(cluster, tmp_path, number):
    host = cluster.host
    client = host.start(
        *(*host.orchestrator, "sweep", host.folder / "program.py"),
        *(f"--case={tmp_path} {name}" for name in ("stall", "quick")),
        *("--scheduler", cluster.address, "--keys", cluster.keys),
        cwd=tmp_path,
    )
    answer = tmp_path / "case-1/answer"
    host.until(lambda: len(starts(tmp_path)) == 2 and answer.exists() and answer.read_text())
    client.send_signal(number)
    host.until(lambda: not any(host.is_running(int(pid)) for _, pid, _ in starts(tmp_path)))
    assert answer.read_text() == "QUICK"
    assert ("case 1: status 0" in client.stdout.read()) == (number == signal.SIGINT)


def test_a_pool_may_use_its_hosts_memory_and_a_sweep_leaves_nothing_behind(cluster, tmp_path):
    assert cluster.map(tmp_path, ["a"])[0].status == 0
    address, security = _connection(cluster.address, cluster.keys, tls=True)
    with distributed.Client(address, security=security) as client:
        limits = {each["memory_limit"] for each in client.scheduler_info()["workers"].values()}
        assert limits == {distributed.system.MEMORY_LIMIT}
        cluster.host.until(lambda: not client.get_metadata([]))


@pytest.mark.parametrize("rerun", [True, False])
def test_a_worker_is_killed_mid_run(cluster, tmp_path, rerun):
    names = ["stall0", "stall1", "stall2", "stall3"]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        sweep = threads.submit(cluster.map, tmp_path, names, rerun=rerun)
        try:
            cluster.host.until(lambda: len(starts(tmp_path)) == 2)
            victim, pid, state = starts(tmp_path)[0]
            cluster.kill(state)
            cluster.host.until(lambda: not cluster.host.is_running(int(pid)))
        finally:
            (tmp_path / "go").touch()
        results = dict(zip(names, sweep.result(60), strict=True))
    started = [name for name, _, _ in starts(tmp_path)]
    assert {name: started.count(name) for name in names} == {
        name: result.attempts for name, result in results.items()
    }
    lost = results.pop(victim)
    assert (lost.status, lost.attempts) == ((0, 2) if rerun else (137, 1))
    assert {(result.status, result.attempts) for result in results.values()} == {(0, 1)}


def test_tls_can_be_turned_off_but_only_by_asking(host):
    address = f"tcp://127.0.0.1:{free_port()}"
    host.start("dask", "scheduler", f"--host={address}", "--dashboard-address=127.0.0.1:0")
    assert "--no-tls" in host.run(*host.orchestrator, "pool", "--join", address).stderr
    host.start_pool("--join", address, "--no-tls")
    assert map_cases("vector_example", [[]], scheduler=address, tls=False)[0].status == 0


def test_a_lost_scheduler_is_an_error_and_ends_the_jobs(host, tmp_path):
    cluster = Cluster(host)
    cluster.fill()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        sweep = threads.submit(cluster.map, tmp_path, ["stall"])
        ((_, pid, state),) = host.until(lambda: starts(tmp_path))
        cluster.scheduler.kill()
        with pytest.raises(PoolError, match="scheduler"):
            sweep.result(60)
    assert cluster.pools[state].wait(60) == 1
    assert not host.is_running(int(pid))
