"""Opening, closing, interrupting and killing a host."""

import asyncio
import gc
import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from orchestrator import Device
from tests.runtime.kernels import Gate, fail, gated_fill, increment, is_gone, raises, wait_for

STUCK_PROGRAM = """
import os, sys, threading, time
from orchestrator import Device
from tests.runtime.kernels import increment, spin, wait_for

def open_device():
    global dev
    dev = Device(task_window=4, heap_bytes=1024)

# The device must outlive the thread that opened it.
opener = threading.Thread(target=open_device)
opener.start()
opener.join()
with dev:
    x = dev.zeros(1, "int32")
    with dev.scope():
        dev.alloc(1)
        dev.submit(spin, x)
    wait_for(dev.running)
    print(flush=True)
    {blocked_call}
"""


def start_stuck(blocked_call):
    command = [sys.executable, "-c", STUCK_PROGRAM.format(blocked_call=blocked_call)]
    host = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert host.stdout.readline(), host.stderr.read()
    family = psutil.Process(host.pid).children(recursive=True)
    assert len(family) >= 3
    return host, family


@pytest.mark.parametrize(
    "blocked_call",
    [
        "dev.wait()",
        "x.numpy()",
        "while True: dev.submit(increment, x)",
        "with dev.scope(): dev.alloc(1)",
    ],
)
def test_ctrl_c_stops_a_blocked_host(blocked_call):
    host, family = start_stuck(blocked_call)
    wait_for(lambda: psutil.Process(host.pid).status() == psutil.STATUS_SLEEPING)
    os.killpg(host.pid, signal.SIGINT)
    _, errors = host.communicate(timeout=10)
    assert errors.count(b"KeyboardInterrupt") == 1
    assert all(map(is_gone, family))


def test_no_process_outlives_a_killed_host():
    host, family = start_stuck("dev.wait()")
    host.kill()
    host.communicate(timeout=10)
    wait_for(lambda: all(map(is_gone, family)))


def test_a_forked_child_is_refused_and_does_not_keep_the_device_alive():
    in_child = "\n".join(
        [
            "if os.fork(): dev.wait()",
            "    try: dev.submit(increment, x)",
            "    except Exception as error: print(os.getpid(), error, flush=True)",
            "    time.sleep(60)",
        ]
    )
    host, family = start_stuck(in_child)
    child, message = host.stdout.readline().decode().split(" ", 1)
    try:
        assert "belongs to the parent process" in message
        host.kill()
        wait_for(lambda: all(is_gone(each) for each in family if each.pid != int(child)))
    finally:
        os.kill(int(child), signal.SIGKILL)
        host.communicate()


def test_closing_or_dropping_a_device_leaks_nothing():
    me = psutil.Process()
    gc.collect()
    descriptors, children = me.num_fds(), set(me.children())
    kept = []
    for number in range(6):
        device = Device()
        x = device.zeros(8)
        device.submit(increment, x)
        if number % 2:
            kept.append(x)
            device.close()
        del device, x
    gc.collect()
    assert (me.num_fds(), set(me.children())) == (descriptors, children)


def test_closing_ends_even_stopped_processes():
    device = Device()
    device.submit(increment, device.zeros(8))
    device.wait()
    supervisor = psutil.Process(device.statistics().aicpu_pid).parent()
    family = [supervisor, *supervisor.children()]
    os.killpg(supervisor.pid, signal.SIGSTOP)
    device.close()
    wait_for(lambda: all(map(is_gone, family)))


def test_an_idle_device_sleeps(device):
    device.submit(increment, device.zeros(8))
    device.wait()
    statistics = device.statistics()
    processes = [psutil.Process(pid) for pid in (statistics.aicpu_pid, *statistics.worker_pids)]
    wait_for(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in processes))


def test_eight_devices_at_once_all_finish():
    devices = [Device() for _ in range(8)]
    try:
        tensors = [device.zeros(8) for device in devices]
        for _ in range(2000):
            for device, x in zip(devices, tensors, strict=True):
                device.submit(increment, x)
        assert all((x.numpy() == 2000).all() for x in tensors)
    finally:
        for device in devices:
            device.close()


async def test_wait_async_lets_the_event_loop_run(device):
    gate, x = Gate(device), device.empty(8)
    device.submit(gated_fill, gate.tensor, x, 4.0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(device.wait_async(), 0.05)
    asyncio.get_running_loop().call_soon(gate.open)
    await device.wait_async()
    assert device.statistics().unretired == 0
    np.testing.assert_array_equal(x.numpy(), 4)
    device.submit(fail, x, False)
    with raises("assert"):
        await device.wait_async()


def test_exiting_with_success_does_not_hide_a_failed_task():
    with raises("assert"), Device() as device:
        device.submit(fail, device.empty(8), False)
        sys.exit()


def test_a_device_works_with_the_standard_streams_closed():
    program = """
import os
from orchestrator import Device
from tests.runtime.kernels import fill
os.closerange(0, 3)
with Device() as dev:
    x = dev.empty(8)
    dev.submit(fill, x, 7.0)
    status = int(x[0].item())
os._exit(status)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 7


def test_a_group_is_refused_once_one_of_its_ranks_has_been_closed():
    with Device() as device:
        device.group(3)[2].close()
        assert not any(rank.closed for rank in device.group(2))
        for ranks in (3, 4, None):
            with raises("invalid-args", "rank 2", "closed"):
                device.group(ranks)
