"""Which pages of GM a runner may write: those of its task's buffers.

Without this, a runaway loop would never crash. It would overwrite every tensor after its own, and
then fill the machine's memory.
"""

import mmap
from typing import Annotated

from aicore_sim.abi import TensorDescriptor
from aicore_sim.core.runner_records import Runner
from runtime.limits import MAX_TENSORS
from runtime.native.functions import native
from runtime.native.pointers import copy_record, on_stack
from runtime.native.system import mprotect
from runtime.records import I64, Array, Inline, Record, record

_PAGE = mmap.PAGESIZE
_READ, _READ_WRITE = mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE
# Closing takes time for each page, which tasks on small views of large buffers would feel.
_LARGEST_CLOSED_BYTES = 1 << 20


@record
class Pages(Record):
    start: I64
    size: I64


@record
class Access(Record):
    count: I64
    ranges: Annotated[Array[Pages], Inline(MAX_TENSORS)]


@native
def grant_access(granted: Access, runner: Runner) -> None:
    wanted = on_stack(Access)
    wanted.count = runner.tensor_count
    for index in range(wanted.count):
        _find_pages(wanted.ranges[index], runner.tensors[index])
    closed = False
    for index in range(granted.count):
        pages = granted.ranges[index]
        if pages.size <= _LARGEST_CLOSED_BYTES and not _includes(wanted, pages):
            mprotect(pages.start, pages.size, _READ)
            closed = True
    for index in range(wanted.count):
        pages = wanted.ranges[index]
        if closed or not _includes(granted, pages):  # neighbours may share a page
            mprotect(pages.start, pages.size, _READ_WRITE)
    copy_record(granted, wanted)


@native
def _find_pages(pages: Pages, tensor: TensorDescriptor) -> None:
    start, size = tensor.address, tensor.buffer_bytes
    if tensor.peer_count:
        start -= tensor.peer_rank * tensor.peer_stride
        size += (tensor.peer_count - 1) * tensor.peer_stride
    pages.start = start & -_PAGE
    pages.size = ((start + size + _PAGE - 1) & -_PAGE) - pages.start


@native
def _includes(access: Access, pages: Pages) -> bool:
    found = False
    for index in range(access.count):
        other = access.ranges[index]
        found |= other.start == pages.start and other.size == pages.size
    return found
