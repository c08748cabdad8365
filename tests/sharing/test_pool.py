"""Jobs on a real pool, sent by the command line and by the asyncio client."""

import asyncio
import contextlib
import os
import re
import stat
from pathlib import Path

import psutil
import pytest

from orchestrator.pool import Pool
from runtime.errors import CompileError, UsageError
from tests.sharing.pool_jobs import SLEEPER, is_free, start_sleeper


@pytest.fixture(params=["local", "network"])
def either(request):
    if request.param == "local":
        return Pool(request.getfixturevalue("address"))
    address, keys = request.getfixturevalue("network")
    return Pool(address, keys=keys)


def test_an_example_runs_on_the_default_socket_which_is_private(module_host, address):
    result = module_host.run(*module_host.orchestrator, "run", "vector_example", "--pool", "local")
    assert result.returncode == 0, result.stderr
    assert "max diff" in result.stdout
    (path,) = module_host.state.glob("*.sock")
    assert (address, stat.S_IMODE(path.stat().st_mode)) == (f"ipc://{path}", 0o600)


def test_the_trace_of_a_job_that_overran_comes_back(host, address, program, tmp_path):
    path = program("""
        from tests.runtime.kernels import copy, spin
        def main(dev):
            x = dev.zeros(16)
            dev.submit(spin, x)
            dev.submit(copy, x, dev.zeros(16))
    """)
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "graph.json").write_text("mine")
    options = ["--pool", address, "--max-time", "3", "--trace", folder]
    result = host.run(*host.orchestrator, "run", path, *options)
    assert result.returncode != 0
    assert f"trace: {folder}/report.html" in result.stderr
    assert "awaits task 0 (`spin`" in result.stderr
    assert "kernel `spin` on core" in (folder / "report.html").read_text()
    assert (folder / "graph.json").read_text() == "mine"
    assert '"read-after-write"' in (folder / "graph.1.json").read_text()


def test_the_command_sends_files_and_gets_back_files_output_and_status(host, address, program):
    program("FACTOR = 3", "helper.py")
    path = program("""
        import os, sys, helper
        log = open("unflushed.txt", "w")
        def main(dev):
            os.mkdir("out")
            with open("out/big.bin", "wb") as file:
                file.write(bytes(range(256)) * 4096 * helper.FACTOR)
            log.write("kept")
            print(sys.argv[1:], dev.chip.name, dev.chip.clusters, dev.settings.id)
            print("complaint", file=sys.stderr)
            sys.exit(2)
    """)
    program("old", "unflushed.txt")
    options = ["--platform", "a2a3", "--set", "clusters=2", "--device", "3", "--send", "helper.py"]
    result = host.run(
        *host.orchestrator, "run", path, "--pool", address, *options, "--", "-x", "é y", cwd="."
    )
    assert result.returncode == 2, result.stderr
    assert result.stdout.startswith("['-x', 'é y'] a2a3 2 3\n")
    assert "complaint" in result.stderr
    assert (path.parent / "out/big.bin").read_bytes() == bytes(range(256)) * 4096 * 3
    assert (path.parent / "unflushed.txt").read_text() == "kept"
    assert (path.parent / "unflushed.txt.~1~").read_text() == "old"


@pytest.mark.parametrize("with_a_thread", [False, True])
async def test_a_job_ends_as_a_python_process_would(address, program, with_a_thread):
    path = program(f"""
        import atexit, ctypes, threading
        log = open("log", "w")
        def main(dev):
            log.write("unflushed")
            atexit.register(print, "at exit", end="")
            ctypes.CDLL(None).printf(b"from C")
            if {with_a_thread}:
                threading.Timer(0.1, log.write, [" and late"]).start()
    """)
    result = await Pool(address).run(path)
    assert result.files == {"log": b"unflushed" + b" and late" * with_a_thread}
    assert "at exit" in result.stdout and "from C" in result.stdout


@pytest.mark.parametrize(
    "setup",
    [
        "class Saver:\n def __del__(self): os.write(file, json.dumps(1).encode())\nsaver = Saver()",
        "atexit.register(os.write, file, b'1')",
        "weakref.finalize(os, os.write, file, b'1')",
    ],
)
async def test_what_a_job_leaves_for_its_exit_is_done(address, program, setup):
    opening = "import atexit, json, os, weakref\nfile = os.open('out', os.O_CREAT | os.O_WRONLY)"
    result = await Pool(address).run(program(f"{opening}\n{setup}\ndef main(dev): pass"))
    assert (result.files, result.stderr) == ({"out": b"1"}, "")


async def test_a_forked_child_that_passes_does_not_answer_for_the_job(address, program):
    path = program("""
        import os, sys
        def main(dev):
            if child := os.fork():
                os.waitpid(child, 0)
                sys.exit("the parent failed")
    """)
    result = await Pool(address).run(path)
    assert result.status == 1 and "the parent failed" in result.stderr


async def test_a_job_that_is_answered_early_leaves_nothing_behind(module_host, address, program):
    path = program("""
        import atexit, os
        def main(dev):
            print(os.getcwd(), os.getpid(), dev.statistics().aicpu_pid, end=" ", flush=True)
            os.system("sleep 600 & echo $!")
            atexit.register(print, "last words", end="")
    """)
    result = await Pool(address).run(path, device=2)
    assert result.status == 0 and result.stdout.endswith("last words")
    workspace, *pids = result.stdout.splitlines()[0].split()
    assert is_free(module_host, "2")
    assert not any(module_host.is_running(int(pid)) for pid in pids if pid != "None")
    module_host.until(lambda: not os.path.exists(workspace))


@pytest.mark.parametrize("victims", ["devices", "everything"])
async def test_spares_that_died_while_idle_are_not_used(host, victims):
    pool = host.start_pool("--spares", "1")

    def family(name=""):
        members = psutil.Process(pool.pid).children(recursive=True)
        return [process for process in members if name in process.name()]

    (aicpu,) = host.until(lambda: family("ringside-aicpu"))
    doomed = [aicpu.parent(), aicpu] if victims == "devices" else family()
    for process in doomed[1:] if victims == "devices" else doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    host.until(lambda: not any(host.is_running(process.pid) for process in doomed))
    assert (await Pool(pool.address).run("vector_example")).status == 0


async def test_errors_come_back_with_their_class_and_kind(address, program):
    pool = Pool(address)
    result = await pool.run(
        program("""
        from aicore_sim import lang as pl
        @pl.kernel
        def backwards(x: pl.In):
            pl.store(x, pl.load(x))
        def main(dev):
            dev.submit(backwards, dev.zeros((8, 32), "float32"))
        """)
    )
    assert (result.status, type(result.error), result.error.kind) == (1, CompileError, "direction")
    assert "program.py:5" in result.error.message and "program.py:5" in result.stderr
    result = await pool.run(program("def main(dev): 1 / 0"))
    assert (result.status, result.error.kind) == (1, "exception")
    assert "ZeroDivisionError" in result.error.message
    assert result.stderr.count("  File ") == 1  # the program's own frame
    result = await pool.run(program("def main(dev) pass"))
    assert "SyntaxError" in result.stderr and result.stderr.count("  File ") == 1
    assert (await pool.run("no_such_example")).status == 2
    assert (await pool.run("vector_example", settings={"wrokers": 1})).error.kind == "config"
    assert "serves device 2,3" in (await pool.run("vector_example", device=0)).error.message
    result = await pool.run("vector_example", device_num=3)
    assert result.status == 2 and result.error.message.startswith("`device_num=3` is more")
    result = await pool.run("allreduce", ["--ranks", 2])
    assert "Submit it with `device_num=2`." in result.error.message
    with pytest.raises(UsageError, match=r"missing\.py"):
        await pool.run("missing.py")


async def test_no_job_sees_anything_of_an_earlier_one(address, program):
    path = program("""
        import os, random, numpy as np
        def main(dev):
            print(hasattr(np, "stain"), "STAIN" in os.environ, os.path.exists("stain"))
            print(random.random(), np.random.rand(), dev.settings.id, os.environ["TASK_DEVICE"])
            np.stain = os.environ["STAIN"] = "1"
            open("stain", "w").close()
    """)
    results = await asyncio.gather(*(Pool(address).run(path) for _ in range(5)))
    rows = [result.stdout.split() for result in results]
    assert {tuple(row[:3]) for row in rows} == {("False",) * 3}
    assert len({row[3] for row in rows}) == len({row[4] for row in rows}) == 5
    for row, result in zip(rows, results, strict=True):
        assert [int(row[5])] == [int(row[6])] == result.devices
        assert result.files == {"stain": b""}


async def test_jobs_share_the_locks_and_limits_of_task_submit(module_host, address, program):
    pool, holder = Pool(address), module_host.hold("2")
    assert (await pool.run("vector_example")).devices == [3]
    result = await pool.run("vector_example", device=2, timeout=0.1)
    assert (result.status, result.stdout) == (75, "")
    assert "Raise `timeout` to" in result.error.message
    module_host.submit("--kill", holder)
    result = await pool.run(program(SLEEPER), max_time=0.3)
    assert result.status == 143
    assert "Raise `max_time` to" in result.error.message


async def test_output_streams_and_cancelling_frees_the_device(module_host, address, program):
    printed = asyncio.Queue()
    job = asyncio.create_task(
        Pool(address).run(program(SLEEPER), device=2, on_output=lambda _, t: printed.put_nowait(t))
    )
    pid = int(await printed.get())
    assert module_host.submit("--timeout", "0.1", "--device", "2", "--run", "true").returncode == 75
    job.cancel()
    await asyncio.wait([job])
    assert is_free(module_host, "2")
    assert not module_host.is_running(pid)


async def test_a_flood_of_output_and_a_large_file_arrive_whole(either, program):
    content = os.urandom(3 << 20)
    Path("sent").write_bytes(content)
    path = program("""
        import os
        def main(dev):
            print('€' * 10_000_000)
            os.rename("sent", "returned")
    """)
    result = await either.run(path, files=["sent"])
    assert result.stdout.startswith("€" * 10_000_000 + "\n")
    assert result.files == {"returned": content}


def test_output_that_nobody_reads_holds_up_the_job_and_fills_no_memory(host, either, program):
    path = program("""
        import os, select, sys
        def main(dev):
            os.set_blocking(1, False)
            for count in range(50_000):
                if not select.select([], [1], [], 0.5)[1]:
                    break
                os.write(1, bytes(4096))
            open(sys.argv[1], "w").write(f"{count}\\n")
            os.set_blocking(1, True)
    """)
    options = ("--pool", either.address, *["--keys", either.keys] * bool(either.keys))
    client = host.start(*host.orchestrator, "run", path, *options, "--", host.folder / "count")
    count = host.pid_in("count")
    assert count < 5000
    assert client.stdout.read().count("\0") == 4096 * count and client.wait(30) == 0


def test_a_client_whose_output_is_closed_ends_as_a_command_would(host, address, program):
    path = program("def main(dev): print('line\\n' * 100_000)")
    script = f'"$@" run {path} --pool {address}'
    result = host.run("bash", "-o", "pipefail", "-c", f"{script} | true", "-", *host.orchestrator)
    assert (result.returncode, result.stderr) == (141, "")
    result = host.run("bash", "-c", f"{script} >&-", "-", *host.orchestrator)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_group_gets_its_devices(host, address):
    command = (*host.orchestrator, "run", "allreduce", "--pool", address)
    assert "--device-num 2" in host.run(*command, "--", "--ranks", "2").stderr
    result = host.run(*command, "--device-num", "2", "--", "--ranks", "2")
    assert result.returncode == 0, result.stderr


def test_no_file_is_lost_on_its_way_back(host, address, program, tmp_path):
    path = program("""
        import os
        def main(dev):
            os.replace("new", "old")
            open("data", "a").write("!")
    """)
    for name, text in (("new", "1"), ("old", "2"), ("data", "unrelated")):
        program(text, name)
    (host.folder / "data").write_text("sent")
    sent = (f"--send={name}" for name in ("new", "old", host.folder / "data"))
    result = host.run(*host.orchestrator, "run", path, "--pool", address, *sent, cwd=".")
    assert result.returncode == 0, result.stderr
    kept = {file.name: file.read_text() for file in tmp_path.iterdir() if file != path}
    assert kept == {"new": "1", "old": "1", "data": "sent!", "data.~1~": "unrelated"}


def test_a_file_with_no_place_to_go_is_kept_elsewhere(host, address, program):
    path = program("def main(dev): [open(name, 'w').write(name) for name in ('a', 'bb')]")
    (host.folder / "a").mkdir()
    command = (*host.orchestrator, "run", path, "--pool", address)
    result = host.run(*command, env={"TMPDIR": str(host.folder)})
    assert (host.folder / "bb").read_text() == "bb"
    assert Path(re.search(r"written is in (\S+)", result.stderr)[1], "a").read_text() == "a"


def test_a_killed_client_frees_its_device(module_host, address, program):
    client, pid = start_sleeper(module_host, program, "--pool", address, "--device", "3")
    client.kill()
    assert is_free(module_host, "3")
    assert not module_host.is_running(pid)


def test_a_killed_supervisor_is_reported_and_its_job_ended(module_host, address, program):
    client, pid = start_sleeper(module_host, program, "--pool", address)
    psutil.Process(pid).parent().kill()
    assert client.wait(30) == 137
    assert not module_host.is_running(pid)
