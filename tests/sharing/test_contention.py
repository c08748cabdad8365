"""200 mixed jobs fight for 4 devices while clients, supervisors and jobs are killed."""

import collections
import contextlib
import json
import random
import signal

import psutil

# Each job takes a witness lock per device, apart from task-submit's own. A child that has left
# the session keeps those locks, so they are free only if everything of the last holder has ended.
JOB = """
for device in ${TASK_DEVICE//,/ }; do
    exec {witness}>> witness$device
    flock -n -E 9 $witness
    [ $? = 9 ] && echo $device >> held-twice
done
setsid env -i sleep 600 &
echo $$ > pids/$TASKQUEUE_TASK_ID
echo $TASK_DEVICE >> ran
sleep $1
"""


def test_no_device_is_held_twice_and_none_stays_held(host):
    rng = random.Random(4)
    (host.folder / "job.sh").write_text(JOB)
    (host.folder / "pids").mkdir()
    host.submit("--devices", "0-3")
    clients, kills = [], collections.Counter()

    def waiting():
        return [client for client in clients if client.poll() is None]

    def kill_something():
        victim = rng.choice(["client", "supervisor", "job"])
        number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
        with contextlib.suppress(psutil.NoSuchProcess, OSError, ValueError, IndexError):
            if victim == "client":
                process = psutil.Process(rng.choice(waiting()).pid)
            else:
                job = (host.state / "devices" / str(rng.randrange(4))).read_text()
                record = json.loads((host.state / "jobs" / job / "record.json").read_text())
                pid = (
                    record["pid"]
                    if victim == "supervisor"
                    else (host.folder / "pids" / job).read_text()
                )
                process = psutil.Process(int(pid or ""))
                if process.cwd() != str(host.folder):  # the id has gone to a stranger
                    return
            process.send_signal(number)
            kills[victim] += 1

    for _ in range(200):
        wanted = rng.choice(
            [
                ["--device", "auto"],
                ["--device", "auto"],
                ["--device-num", rng.randint(2, 4)],
                ["--device", ",".join(map(str, rng.sample(range(4), rng.randint(1, 2))))],
            ]
        )
        limits = rng.choice([[]] * 6 + [["--max-time", "0.03"], ["--timeout", "0.05"]])
        command = f"exec bash job.sh {rng.choice([0, 0.03, 0.1])} # {{}}"
        clients.append(host.start("task-submit", *wanted, *limits, "--run", command, stderr=None))
        host.until(lambda: len(waiting()) < 12)
        if rng.random() < 0.5:
            kill_something()

    statuses = collections.Counter(client.wait(120) for client in clients)
    assert set(statuses) <= {0, 75, 130, 137, 143, -signal.SIGKILL, -signal.SIGTERM}
    assert statuses[0] >= 50 and len(kills) == 3, (statuses, kills)
    last = host.submit("--timeout", "30", "--device-num", "4", "--run", "bash job.sh 0 {}")
    assert last.returncode == 0
    assert not (host.folder / "held-twice").exists()
    assert len((host.folder / "ran").read_text().split()) >= statuses[0]
    for device in range(4):
        for lock in (f"state/devices/{device}", f"witness{device}"):
            assert host.run("flock", "-n", lock, "true").returncode == 0


def test_the_witness_notices_a_device_that_is_held_twice(host):
    (host.folder / "job.sh").write_text(JOB)
    (host.folder / "pids").mkdir()
    host.submit("--device", "0", "--run", "bash job.sh 0; bash job.sh 0")
    assert (host.folder / "held-twice").read_text() == "0\n"
