"""Atomics, calls through pointers, and the parts of the C library that native code uses."""

import mmap as mmap_flags
import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from runtime.board import OUT_OF_MEMORY_STATUS
from runtime.libc import MAP_NORESERVE
from runtime.native.functions import external, native
from runtime.native.pointers import (
    POINTER,
    WORD,
    address_of,
    bytes_at,
    on_stack,
    uint16s_at,
    uint32s_at,
    words_at,
)
from runtime.records import I32, I64, Record, record

_PRIVATE_PAGES = mmap_flags.MAP_PRIVATE | mmap_flags.MAP_ANONYMOUS | MAP_NORESERVE
_READ_WRITE = mmap_flags.PROT_READ | mmap_flags.PROT_WRITE
_WALL_CLOCK = time.CLOCK_MONOTONIC
_CPU_CLOCK = time.CLOCK_THREAD_CPUTIME_ID


@record
class Timespec(Record):
    seconds: I64
    nanoseconds: I64


@external
def _exit(status: I32) -> None: ...
@external
def calloc(count: int, size: int) -> int: ...
@external
def free(address: int) -> None: ...
@external
def memset(address: int, byte: I32, count: int) -> int: ...
@external
def memchr(address: int, byte: I32, count: int) -> int: ...
@external
def memcpy(destination: int, source: int, count: int) -> int: ...
@external
def mmap(address: int, size: int, access: int, flags: int, file: int, offset: int) -> int: ...
@external
def munmap(address: int, size: int) -> I32: ...
@external
def madvise(address: int, size: int, advice: I32) -> I32: ...
@external
def mprotect(address: int, size: int, access: int) -> I32: ...
@external
def clock_gettime(clock: int, result: int) -> I32: ...
@external
def kill(pid: I32, number: I32) -> I32: ...
@external
def getpid() -> I32: ...
@external
def sched_yield() -> I32: ...
@external
def sched_getcpu() -> I32: ...
@external
def syscall(number: int, first: int, second: int, third: int, fourth: int) -> int: ...


@native
def allocate(size: int) -> int:
    """Zeroed private memory. With none left the process ends, which the host reports.

    So code that the host runs in its own process must not use it.
    """
    address = calloc(1, size)
    if not address:
        _exit(OUT_OF_MEMORY_STATUS)
    return address


@native
def try_reserve_pages(size: int) -> int:
    """Zeroed private pages that cost nothing until touched, or 0."""
    address = mmap(0, size, _READ_WRITE, _PRIVATE_PAGES, -1, 0)
    return 0 if address == -1 else address


@native
def reserve_pages(size: int) -> int:
    """As `allocate` does, this ends the process if there are none."""
    address = try_reserve_pages(size)
    if not address:
        _exit(OUT_OF_MEMORY_STATUS)
    return address


@native
def _read_clock(clock: int) -> int:
    now = on_stack(Timespec)
    clock_gettime(clock, address_of(now))
    return now.seconds * 1_000_000_000 + now.nanoseconds


@native
def wall_ns() -> int:
    return _read_clock(_WALL_CLOCK)


@native
def cpu_ns() -> int:
    return _read_clock(_CPU_CLOCK)


@native
def load_bits(address: int, shift: int) -> int:
    """An element of `1 << shift` bytes."""
    if shift >= 2:
        return uint32s_at(address)[0] if shift == 2 else words_at(address)[0]
    return bytes_at(address)[0] | (bytes_at(address)[1] << 8 if shift else 0)


@native
def copy_element(target: int, source: int, shift: int) -> None:
    """A copy of a constant size is no call."""
    if shift == 2:
        uint32s_at(target)[0] = uint32s_at(source)[0]
    elif shift == 1:
        uint16s_at(target)[0] = uint16s_at(source)[0]
    elif shift == 0:
        bytes_at(target)[0] = bytes_at(source)[0]
    else:
        words_at(target)[0] = words_at(source)[0]


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


def _define_atomic(operation: str) -> Any:
    @intrinsic
    def atomic(context: Any, address: Any, value: Any) -> Any:
        return types.int64(
            types.int64, types.int64
        ), lambda context, builder, call, args: builder.atomic_rmw(
            operation, _word_at(builder, args[0]), args[1], "seq_cst"
        )

    return atomic


# Each takes the address of an int64 and an operand, and returns the old value.
atomic_add = _define_atomic("add")
atomic_or = _define_atomic("or")
atomic_min = _define_atomic("min")


@intrinsic
def compare_and_swap(context: Any, address: Any, old: Any, new: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        result = builder.cmpxchg(_word_at(builder, args[0]), args[1], args[2], "seq_cst")
        return builder.extract_value(result, 1)

    return types.boolean(types.int64, types.int64, types.int64), lower


@intrinsic
def load_acquire_int32(context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.IntType(32).as_pointer())
        return builder.sext(builder.load_atomic(pointer, "acquire", 4), WORD)

    return types.int64(types.int64), lower


def _define_prefetch(to_write: bool) -> Any:
    def lower(context: Any, builder: Any, call: Any, args: Any) -> None:
        pointer, number = builder.inttoptr(args[0], POINTER), ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [POINTER, number, number, number])
        hint = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(hint, [pointer, number(int(to_write)), number(3), number(1)])

    return intrinsic(lambda context, address: (types.none(types.int64), lower))


# Hints that an address is about to be written, or only read, which leaves other CPUs their copies.
prefetch, prefetch_to_read = _define_prefetch(True), _define_prefetch(False)


@intrinsic
def full_fence(context: Any) -> Any:
    """Orders earlier stores before later loads, which release and acquire do not."""

    def lower(context: Any, builder: Any, call: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.none(), lower


@intrinsic
def call_pointer(context: Any, function: Any, argument: Any) -> Any:
    """Call a `void function(int64)`."""

    def lower(context: Any, builder: Any, call: Any, args: Any) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [WORD])
        builder.call(builder.inttoptr(args[0], function_type.as_pointer()), [args[1]])

    return types.none(types.int64, types.int64), lower


@intrinsic
def process_word(context: Any) -> Any:
    """The address of the one global variable, for a signal handler, which takes no argument."""

    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        variable = cgutils.add_global_variable(builder.module, WORD, "process_word")
        variable.linkage, variable.initializer = "common", WORD(0)
        return builder.ptrtoint(variable, WORD)

    return types.int64(), lower


@intrinsic
def ceil_log2(context: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        zeros = builder.ctlz(builder.sub(args[0], WORD(1)), ir.IntType(1)(0))
        return builder.sub(WORD(64), zeros)

    return types.int64(types.int64), lower


@intrinsic
def float32_bits(context: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        narrow = builder.fptrunc(args[0], ir.FloatType())
        return builder.zext(builder.bitcast(narrow, ir.IntType(32)), WORD)

    return types.int64(types.float64), lower
