"""The command line: options, subcommands, and what a job receives."""

import json
import os
import pty
import re

import pytest

from orchestrator.jobs.environment import read_assignments
from orchestrator.jobs.request import parse_ids
from orchestrator.jobs.submit import final_command
from orchestrator.statuses import Refusal


def output(result):
    return [line for line in result.stdout.splitlines() if not line.startswith("[")]


def test_a_job_gets_its_devices_and_its_status_comes_back(host):
    command = "echo $TASK_DEVICE $NPU_LOCKED_DEVICE $TASKQUEUE_INSIDE $PWD; cat; exit 7"
    result = host.submit("--device", "7,4,7", "--run", command)
    assert (result.returncode, output(result)) == (7, [f"7,4 4,7 1 {host.folder}"])
    assert re.search(r"\[npu-lock\] acquired device 7,4 \(pid=\d+\)\n", result.stdout)
    assert result.stdout.endswith("[npu-lock] released device 7,4\n")


def test_a_job_without_a_card_has_no_device_variable(host):
    result = host.submit("--run", "echo ${TASK_DEVICE-unset} {}", env={"TASK_DEVICE": "3"})
    assert output(result) == ["unset {}"]


def test_the_log_shows_the_appended_option(host):
    result = host.submit("--device-num", "2", "--run", "echo hi")
    assert "runs: echo hi --device 0,1\nhi --device 0,1\n" in result.stdout
    assert output(host.submit("--device", "auto", "--no-append", "--run", "echo hi")) == ["hi"]
    assert output(host.submit("--device", "3", "--run", "echo hi")) == ["hi"]


@pytest.mark.parametrize(
    "command",
    [
        *("a $TASK_DEVICE", "a ${TASK_DEVICE}", "a --devices 1", "a -d 0"),
        *("a | b", "a && b", "a; b", "a &", "a <<END\nb\nEND", "for n in 1 2\ndo a\ndone\n"),
    ],
)
def test_nothing_is_appended_to_a_command_that_places_its_ids_or_has_no_one_end(command):
    assert final_command(command, "4,7", append=True) == command


def test_braces_become_the_ids():
    assert final_command("a {} -x{}", "4,7", append=True) == "a 4,7 -x4,7"
    assert final_command("a --load-d 3\n", "4", append=True) == "a --load-d 3 --device 4"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--run"], "give a command"),
        (["--frobnicate", "true"], "--frobnicate"),
        (["--env-file", "/", "true"], "--env-file"),
        (["--time", "5", "true"], "--time"),
        (["--run", "touch", "ran"], "one quoted string"),
        (["true", "--timeout"], "--timeout"),
        (["--max-time", "nan", "true"], "--max-time"),
        (["--timeout=-1", "true"], "--timeout"),
        (["--device", "0,,1", "true"], "--device"),
        (["--device-num", "0", "true"], "--device-num"),
        (["--device-num", "9", "true"], "it has 8"),
        (["--device", "1", "--device-num", "1", "true"], "--device-num"),
        (["--no-device", "--device-num", "1", "true"], "--device-num"),
        (["--ptoas", "0.3", "true"], "--ptoas is not supported"),
        (["--ignore-group-affinity", "true"], "--ignore-group-affinity is not supported"),
        (["--run", "-i", "true"], "terminal"),
        (["--env", "1=2", "true"], "--env"),
        (["--list", "true"], "not both"),
    ],
)
def test_bad_usage_is_refused_by_name(host, arguments, named):
    result = host.submit(*arguments)
    assert result.returncode == 2
    assert named in result.stderr.splitlines()[-1]
    assert not list(host.state.glob("jobs/*"))


def test_ids():
    assert parse_ids("0") == [0]
    assert parse_ids("6, 2-4,3") == [6, 2, 3, 4]
    for bad in ("", "a", "-1", "3-1", "0-99999999", "1.5", "1,"):
        with pytest.raises(ValueError, match="device ids"):
            parse_ids(bad)


def test_a_job_cannot_submit_another(host):
    result = host.submit("--run", "task-submit --run true")
    assert result.returncode == 2
    assert "cannot submit another" in result.stdout


def test_environment(host):
    (host.folder / "vars").write_text("B=file\n")
    result = host.submit(
        *("--env", "A=1=2", "--env", "B=option", "--env", "SSH_KEPT", "--env", "NOT_SET"),
        *("--env-file", "vars", "--run", "echo $A $B $C $SSH_KEPT ${SSH_AUTH_SOCK-dropped}"),
        env={"C": "hush-hush", "SSH_KEPT": "kept", "SSH_AUTH_SOCK": "agent"},
    )
    assert output(result) == ["1=2 file hush-hush kept dropped"]
    assert "NOT_SET" in result.stderr
    public = [path for path in host.state.rglob("*") if path.is_file() and path.name != "log"]
    assert public and not any("hush-hush" in path.read_text() for path in public)


def test_an_env_file_as_people_save_it(tmp_path):
    path = tmp_path / "vars"
    lines = ["export A = 'x # y' # z", "", "# note", r'B="say \"hi\""', "C=a#b # c", "D=", "E=''"]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_assignments(path) == {"A": "x # y", "B": 'say "hi"', "C": "a#b", "D": "", "E": ""}
    for bad in ("A=1\nnonsense", "A=1\nB='open"):
        path.write_text(bad)
        with pytest.raises(Refusal, match="line 2"):
            read_assignments(path)


def test_the_pool_is_set_and_narrowed(host):
    def given(*arguments, **options):
        return output(host.submit(*arguments, "--run", "echo {}", **options))

    assert host.submit("--devices").stdout == "0,1,2,3,4,5,6,7\n"
    assert given("--device", "auto", env={"AVAILABLE_DEVICES": "12,13"}) == ["12"]
    host.submit("--devices", "5,4,3,2")
    assert given("--device-num", "2") == ["5,4"]
    assert given("--device", "auto", env={"TASKQUEUE_DEVICE_POOL": "0-3"}) == ["3"]
    (host.folder / "task-submit.conf").write_text(
        'DEVICE_WHITELIST="2,3"\nDEVICE_BLACKLIST=3,5\nDEVICE_SEQ_2=7,6\n'
    )
    assert given("--device", "auto", cwd=host.folder / "bin") == ["2"]
    assert given("--device", "auto", "--ignore-whitelist") == ["4"]
    assert given("--device-num", "2") == ["7,6"]
    assert host.submit("--devices", "reset").stdout == "0,1,2,3,4,5,6,7\n"


def test_a_detached_job_is_followed_and_replayed(host):
    job = host.detach("echo first; echo second > /dev/stderr; exit 3")
    assert re.fullmatch(r"task_\d{8}_\d{6}_\d+", job)
    for _ in range(2):
        result = host.submit("--wait", job)
        assert (result.returncode, output(result)) == (3, ["first", "second"])
    assert host.submit("--log", job).stdout == result.stdout
    assert host.status(job) == "completed (exit=3)"
    assert host.submit("--cancel", job).returncode == 0
    assert json.loads(host.submit("--stats", "--json").stdout).popitem()[1]["failed"] == 1
    host.submit("--clean")
    assert host.status(job) == "completed (exit=3)"
    host.submit("--clean", "--days", "0")
    assert host.status(job) == "not_found"
    for subcommand in ("--log", "--wait", "--kill", "--cancel"):
        assert host.submit(subcommand, job).returncode == 1


def test_listing_cancelling_and_killing(host):
    running = host.hold("2")
    queued = host.detach("--device", "2", f"touch ran # {'x' * 100} needle")
    assert host.status(queued) == "pending"
    assert host.submit("--find", "needle").stdout.split() == [queued]
    listing = host.submit("--list").stdout
    assert re.search(rf"2  {running}.*Pending:\s+{queued}.*x\.\.\.\nRunning:", listing, re.S)
    snapshot = json.loads(host.submit("--monitor", "--json").stdout)
    assert (snapshot["devices"]["2"], snapshot["pending"][0]["id"]) == (running, queued)
    assert host.submit("--cancel", running).returncode == 1
    assert host.submit("--cancel", queued).returncode == 0
    assert host.submit("--kill", running).returncode == 0
    assert host.status(queued) == "completed (exit=130)"
    assert host.status(running) == "completed (exit=143)"
    assert not (host.folder / "ran").exists()


def test_maintenance_holds_back_new_and_queued_jobs(host):
    running, queued = host.hold("0"), host.detach("--device", "0", "true")
    assert host.submit("--maintenance", "on").stdout == "maintenance on\n"
    assert host.submit("true").returncode == 75
    host.submit("--kill", running)
    assert host.status(queued) == "pending"
    host.submit("--maintenance", "off")
    assert host.submit("--wait", queued).returncode == 0


def test_an_interactive_job_reads_the_terminal(host):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"typed\n")
    result = host.submit("--run", "-i", "read line; echo got $line", stdin=terminal)
    os.close(keyboard)
    os.close(terminal)
    assert output(result) == ["got typed"]


def test_a_detached_job_keeps_nothing_of_its_caller_open(host):
    script = "job=$(task-submit 'sleep 600' 9>&1 <&-); task-submit --status $job"
    assert host.run("bash", "-c", script).stdout in ("pending\n", "running\n")
    host.until(lambda: '"state": "running"' in host.submit("--monitor", "--json").stdout)


def test_large_output_arrives_whole(host):
    assert output(host.submit("--run", "seq 200000")) == [str(n) for n in range(1, 200_001)]


def test_it_imports_nothing_heavy(host):
    result = host.submit("--run", "true", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "orchestrator.jobs.submit" in imported
    assert not imported & {"numpy", "numba", "llvmlite", "zmq", "structlog"}


@pytest.mark.parametrize(("arguments", "status"), [("--run 'echo lost; exit 3'", 3), ("--list", 0)])
def test_output_that_is_closed_from_the_start_is_dropped(host, arguments, status):
    result = host.run("bash", "-c", f"task-submit {arguments} >&-")
    assert (result.returncode, result.stderr) == (status, "")
