"""Builds the tests' C and C++ kernels with the machine's compilers."""

from pathlib import Path

import psutil

from benchmarks import c_kernels

HERE = Path(__file__).parent

AXPY = """
KERNEL {
    for (uint64_t i = 0; i < TENSOR(2)->extent; i++)
        DATA(float, 2)[i] = DATA(float, 0)[i] * float_from(args[3]) + DATA(float, 1)[i];
}
"""

# Arguments: a gate that the test opens, the output, and its value.
GATED_FILL = """
#include <unistd.h>
KERNEL {
    while (!__atomic_load_n(DATA(int, 0), __ATOMIC_ACQUIRE)) usleep(500);
    DATA(int, 1)[0] = args[2];
}
"""


def build(path, source, *options, cpp=False):
    return c_kernels.build(path, source, f"-I{HERE}", *options, cpp=cpp)


def runners(device):
    children = psutil.Process(device._connection.supervisor.pid).children()
    statistics = device.statistics()
    others = {statistics.aicpu_pid, *statistics.worker_pids}
    return [child for child in children if child.pid not in others]
