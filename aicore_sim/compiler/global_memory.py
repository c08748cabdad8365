"""The code that reaches GM: addresses, shadow bytes, the data cache and atomics."""

import functools
import operator
from collections.abc import Callable

from aicore_sim import abi
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.element_types import BOOL, I64, I128, U8, U64, UNSIGNED, DType
from aicore_sim.compiler.llvm_text import Function, Reg
from aicore_sim.compiler.lowering import Lowering, offset_of
from runtime.records import CACHE_LINE
from runtime.shadow_states import UNWRITTEN, WRITTEN

_LONGEST_INLINE_ROW = 256  # in bytes. Longer rows are quicker by `memcpy`, often in one call.


class Elements:
    """The element, or the rows and columns, of an operation's view. Already bounds-checked."""

    def __init__(self, lowering: Lowering, op: ir.Op) -> None:
        self._lowering, self._op, self._code = lowering, op, lowering.code
        view = self._view = op.view
        tensor = view.tensor
        strides = [
            lowering.descriptor(tensor, "strides", axis) for axis in range(len(tensor.shape))
        ]
        self._shadow = lowering.descriptor(tensor, "shadow")
        if view.ranks_away is not None:
            strides.append(lowering.descriptor(tensor, "peer_stride") / view.dtype.size)
            self._shadow = lowering.reg(view.ranks_away).equals(0).select(self._shadow, 0)
        self._offset = lowering.descriptor(tensor, "origin")
        for index, stride in zip(view.first, strides, strict=True):
            self._offset += lowering.reg(index) * stride
        self.address = lowering.descriptor(tensor, "address") + self._offset * view.dtype.size
        self.counts = [lowering.reg(extent) for extent in view.shape]
        self.strides = [  # in elements
            self._code.constant(1)
            if axis.along is None or axis.extent == 1
            else strides[axis.along] * axis.step
            for axis in view.axes
        ]

    def log(self, values: Reg | None = None, pitch: Reg | None = None) -> None:
        """For the checks between cores. A write gives its value, or its rows' address and pitch."""
        if not self._view.axes:
            watching.log_element(self._lowering, self._op, self.address, values)
        else:
            source = (values or self._code.constant(0), pitch or self._code.constant(0))
            block = (self.address, *self.counts, *self.strides)
            watching.log_tile(self._lowering, self._op, *block, *source)

    def check_written(self) -> None:
        lowering, code, view, place = self._lowering, self._code, self._view, self._op.place
        if lowering.settings.checks != "all" or place.allows("uninitialized"):
            return
        template = unwritten_message(view.tensor)
        with code.when(self._shadow.differs(0)):
            if view.axes:
                site = lowering.site(place, "uninitialized", template)
                lowering.service(abi.REQUIRE_WRITTEN, site, *self._block())
                return
            state = code.load(self._shadow + self._offset, U8)
            with code.when(state.equals(UNWRITTEN), rarely=True):
                index = [lowering.reg(x) for x in view.first[: len(view.tensor.shape)]]
                lowering.fail(place, "uninitialized", template, index)

    def mark_written(self) -> None:
        with self._code.when(self._shadow.differs(0)):
            if self._view.axes:
                self._lowering.service(abi.MARK_WRITTEN, *self._block())
            else:
                mark_run_written(self._lowering, self._view.tensor, self._shadow + self._offset, 1)

    def _block(self) -> list[Reg]:
        descriptor = self._lowering.argument(self._view.tensor.slot)
        return [descriptor, self._offset, *self.counts, *self.strides]

    def bypass_cache(self) -> None:
        """Before an access that goes round the data cache: keep the two views of GM the same."""
        lowering, writes = self._lowering, self._op.instruction.gm != "read"
        buffer = lowering.descriptor(self._view.tensor, "address")
        shared = [
            lowering.descriptor(other, "address").equals(buffer)
            for other, is_stored in lowering.cached_tensors.items()
            if writes or is_stored
        ]
        if shared:
            with self._code.when(functools.reduce(operator.or_, shared)):
                lowering.service(abi.CACHE_INVALIDATE if writes else abi.CACHE_WRITE_BACK)

    def load_scalar(self) -> Reg:
        address = self._in_cache()[0] if self._lowering.cached_tensors else self.address
        return self._code.load(address, self._view.dtype)

    def store_scalar(self, value: Reg) -> None:
        code = self._code
        if not self._lowering.cached_tensors:
            code.store(self.address, value)
            return
        address, dirty = self._in_cache()
        code.store(address, value)
        changed = code.constant((1 << value.dtype.size) - 1) << (self.address & CACHE_LINE - 1)
        code.store(dirty, code.load(dirty, I64) | changed)

    def _in_cache(self) -> tuple[Reg, Reg]:
        """Bring the element's line in. Returns where the element and the line's dirty bits are."""
        code, cache = self._code, self._lowering.core_field("cache")
        line = self.address.to(U64) >> CACHE_LINE.bit_length() - 1
        slot = (line * abi.CACHE_HASH >> 64 - abi.CACHE_SLOT_BITS).to(I64)
        tag = code.load(cache + slot * 8 + offset_of(abi.DataCache, "tags"), U64)
        with code.when(tag.differs(line), rarely=True):
            self._lowering.service(abi.CACHE_FILL, self.address)
        data = cache + slot * CACHE_LINE + offset_of(abi.DataCache, "data")
        dirty = cache + slot * 8 + offset_of(abi.DataCache, "dirty")
        return data + (self.address & CACHE_LINE - 1), dirty

    def rows(self) -> tuple[Reg, Reg]:
        """The address of the first row, and the bytes from one row to the next."""
        return self.address, self.strides[0] * self._view.dtype.size

    def rows_if(self, condition: Reg, otherwise: tuple[Reg, Reg]) -> tuple[Reg, Reg]:
        address, pitch = map(condition.select, self.rows(), otherwise)
        return address, pitch

    def copy(self, on_chip: Reg, pitch: Reg, to_chip: bool) -> None:
        """Move the elements to or from rows that are `pitch` bytes apart."""
        code, (rows, columns), (first, down) = self._code, self.counts, self.rows()
        by_core = functools.partial(self.copy_by_core, on_chip, pitch, to_chip)
        width, size = self._view.shape[1], self._view.dtype.size

        def by_rows() -> None:
            with code.loop(rows) as row:
                ends = [on_chip + row * pitch, first + row * down]
                code.copy_bytes(ends[not to_chip], ends[to_chip], columns * size)

        if isinstance(width, int) and width * size <= _LONGEST_INLINE_ROW:
            code.either(self.strides[1].equals(1), by_rows, by_core)
        else:
            by_core()

    def copy_by_core(self, on_chip: Reg, pitch: Reg, to_chip: bool) -> None:
        """`copy`, which for short rows is slower, and quicker to compile."""
        size, constant = self._view.dtype.size, self._code.constant
        ends = [(on_chip, pitch, constant(size)), (*self.rows(), self.strides[1] * size)]
        block = (constant(size.bit_length() - 1), *self.counts)
        self._lowering.service(abi.COPY_BLOCK, *block, *ends[not to_chip], *ends[to_chip])


def unwritten_message(tensor: ir.Tensor, remedy: str | None = None) -> str:
    """A template that takes the element's index."""
    remedy = remedy or "Write it first, or make the tensor with `dev.zeros` or `fill=`."
    return (
        f"it reads `{tensor.name}[{', '.join(['{}'] * len(tensor.shape))}]`, which nothing has "
        f"written. {remedy}"
    )


def mark_run_written(lowering: Lowering, tensor: ir.Tensor, shadow: Reg, length: int) -> None:
    code = lowering.code
    states = code.load(shadow, U8, length)
    code.store(shadow, states.like(WRITTEN))
    counter = lowering.argument(tensor.slot) + offset_of(abi.TensorDescriptor, "newly_written")
    code.store(counter, code.load(counter, I64) + states.differs(WRITTEN).count())


def widest_atomic(code: Function) -> int:
    """The most bytes that the processor can compare and exchange at once."""
    return 8 if code.module.features.isdisjoint(("cx16", "aarch64")) else 16


def update_atomically(
    address: Reg, dtype: DType, update: Callable[[Reg], Reg], lanes: int = 1
) -> Reg:
    """Replace aligned elements by `update(elements)`, atomically across processes.

    Returns the old.
    """
    code, bits = address.code, dtype.bits * lanes
    word = UNSIGNED.get(bits, I128)
    again = code.label()
    code.begin(again)
    # This is only a guess, which the exchange checks. So a torn one does no harm.
    text = f"load volatile i{bits}, {code.pointer(address)}, align {bits // 8}"
    old = code.value(word, 1, text)
    new = update(old.view(dtype)).view(word)
    outcome = code.instruction(f"cmpxchg {code.pointer(address)}, {old}, {new} monotonic monotonic")
    code.jump_if(~code.value(BOOL, 1, f"extractvalue {{{old.type}, i1}} {outcome}, 1"), again)
    return old.view(dtype)
