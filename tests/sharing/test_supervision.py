"""The queue's order, the two time limits, and what is left when a job ends."""

import json
import os
import signal
import sys

import pytest

# Leaves the session, the environment and its parent behind.
ESCAPEE = "(setsid env -i sh -c 'echo $$ > escapee; exec sleep 600' >/dev/null 2>&1 &)"
ESCAPED = f"{ESCAPEE}; until [ -s escapee ]; do sleep 0.01; done"
# Fails if the escapee still runs; a zombie has no command line.
ESCAPEE_IS_GONE = "! grep -qs sleep /proc/$(cat escapee)/cmdline"


def supervisor_of(host, job):
    return json.loads((host.state / "jobs" / job / "record.json").read_text())["pid"]


def test_a_job_that_gave_up_never_runs(host):
    holder = host.hold("0")
    result = host.submit("--timeout", "0.1", "--device", "0", "--run", "touch ran")
    assert result.returncode == 75
    assert "Raise --timeout" in result.stdout
    awaited = host.detach("--device", "0", "touch ran")
    assert host.submit("--timeout", "0.1", "--wait", awaited).returncode == 75
    host.submit("--kill", holder)
    assert host.submit("--device", "0", "--run", "test ! -e ran").returncode == 0


def test_the_queue_timeout_does_not_bound_the_run(host):
    assert host.submit("--timeout", "0.05", "--device", "0", "--run", "sleep 0.3").returncode == 0


@pytest.mark.parametrize(
    ("prelude", "status"), [("true", 143), ("trap 'exit 0' TERM", 143), ("trap '' TERM", 137)]
)
def test_an_overrun_names_the_option(host, prelude, status):
    result = host.submit("--max-time", "0.4", "--run", f"{prelude}; sleep 600 & wait")
    assert result.returncode == status
    assert "Raise --max-time" in result.stdout


def test_a_wide_job_is_not_overtaken(host):
    host.submit("--devices", "0,1")
    holder = host.hold("0")
    wide = host.detach("--device-num", "2", "echo wide >> order; true")
    narrow = [host.detach("--device", device, "echo narrow >> order;") for device in ("auto", "1")]
    assert host.submit("--device", "5", "--run", "true").returncode == 0
    assert {host.status(job) for job in (wide, *narrow)} == {"pending"}
    host.submit("--kill", holder)
    for job in narrow:
        host.submit("--wait", job)
    assert (host.folder / "order").read_text().split() == ["wide", "narrow", "narrow"]


def test_waiting_for_one_device_delays_nobody_else(host):
    host.hold("0")
    host.detach("--device", "0", "true")
    assert "\n1\n" in host.submit("--device", "auto", "--run", "echo {}").stdout


def test_jobs_run_in_order_of_arrival(host):
    holder = host.hold("0")
    jobs = [host.detach("--device", "0", f"echo {n} >> order") for n in range(6)]
    host.submit("--cancel", jobs[2])
    host.submit("--kill", holder)
    host.submit("--wait", jobs[-1])
    assert (host.folder / "order").read_text().split() == list("01345")


def test_a_job_holds_real_locks_and_inherits_none(host):
    result = host.submit(
        *("--device", "1", "--run"), "ls -l /proc/$$/fd; flock -n -E 9 state/devices/1 true"
    )
    assert result.returncode == 9
    assert str(host.state) not in result.stdout


@pytest.mark.parametrize("ending", ["exit 0", "kill -9 $$", "kill -9 0", "sleep 600"])
def test_descendants_end_with_the_job(host, ending):
    host.submit("--device", "0", "--max-time", "1", "--run", f"{ESCAPED}; {ending}")
    assert not host.is_running(host.pid_in("escapee"))


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 143), (signal.SIGKILL, -9)],
)
def test_a_job_ends_with_its_client(host, number, status):
    client = host.start(
        *("task-submit", "--device", "0", "--run", f"{ESCAPEE}; sleep 600"),
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, 2)],
    )
    host.pid_in("escapee")
    client.send_signal(number)
    assert client.wait() == status
    assert host.submit("--device", "0", "--run", ESCAPEE_IS_GONE).returncode == 0


def test_the_next_holder_ends_the_survivors_of_a_killed_one(host):
    job = host.detach("--device", "0,1", f"{ESCAPEE}; sleep 600")
    escapee = host.pid_in("escapee")
    os.kill(supervisor_of(host, job), signal.SIGKILL)
    host.until(lambda: host.status(job) == "completed (exit=137)")
    assert host.is_running(escapee)
    assert host.submit("--run", ESCAPEE_IS_GONE).returncode == 1
    assert host.submit("--device", "1", "--run", ESCAPEE_IS_GONE).returncode == 0


# The interpreter may sit where only root can read it, so all is imported before the user changes.
AS_USER = """
import os, sys, ctypes, encodings.utf_8_sig, locale, orchestrator.jobs.manage
from orchestrator.jobs.command import main
user = int(sys.argv.pop(1))
os.setgroups([61000]), os.setgid(user), os.setuid(user), os.umask(0o077)
ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as after a login
sys.exit(main())
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_a_group_shares_devices_and_nothing_else(host):
    def as_user(user, *arguments):
        return host.run(sys.executable, "-c", AS_USER, user, *arguments)

    host.state.mkdir()
    for folder in (host.folder, host.state):
        os.chown(folder, 0, 61000)
        folder.chmod(0o2770)
    ann, bob = 61001, 61002
    job = as_user(ann, "--device", "0", f"{ESCAPEE}; sleep 600").stdout.strip()
    try:
        escapee = host.pid_in("escapee")
        assert job in as_user(bob, "--list").stdout
        assert as_user(bob, "--find", "sleep").stdout == ""
        for subcommand in ("--kill", "--cancel", "--log", "--wait"):
            assert "another user" in as_user(bob, subcommand, job).stderr
        for private in ("log", "orders"):
            assert as_user(bob, "--run", f": < state/jobs/{job}/{private}").returncode == 1
        assert as_user(bob, "--maintenance", "on").returncode == 1
        assert as_user(bob, "--timeout", "0.1", "--device", "0", "--run", "true").returncode == 75

        os.kill(supervisor_of(host, job), signal.SIGKILL)
        assert as_user(bob, "--timeout", "0.3", "--device", "0", "--run", "true").returncode == 75
        assert "\n1\n" in as_user(bob, "--device", "auto", "--run", "echo {}").stdout
        waiting = as_user(bob, "--device", "0", "true").stdout.strip()
        assert host.is_running(escapee)
    finally:
        as_user(ann, "--kill", job)
    assert as_user(bob, "--wait", waiting).returncode == 0
    assert not host.is_running(escapee)
