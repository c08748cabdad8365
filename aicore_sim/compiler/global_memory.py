"""The code that reaches GM: addresses, shadow bytes, the data cache and atomics."""

import functools
import operator
from collections.abc import Callable

from aicore_sim import abi
from aicore_sim.compiler import ir, watching
from aicore_sim.compiler.element_types import BOOL, I64, I128, U8, U64, UNSIGNED, DType
from aicore_sim.compiler.llvm_text import Function, Reg
from aicore_sim.compiler.lowering import VECTOR_BYTES, Lowering, offset_of
from runtime.records import CACHE_LINE
from runtime.shadow_states import UNWRITTEN, WRITTEN

_STRIP = 4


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
        if self._lowering.settings.checks != "all" or self._op.place.allows("uninitialized"):
            return
        code, view = self._code, self._view
        with code.when(self._shadow.differs(0)):
            if view.axes:
                found = self._visit_shadow("count_unwritten", _count_unwritten).differs(0)
            else:
                found = code.load(self._shadow + self._offset, U8).equals(UNWRITTEN)
            with code.when(found, rarely=True):
                self._report_unwritten()

    def _report_unwritten(self) -> None:
        code, view, lowering = self._code, self._view, self._lowering
        element = [lowering.reg(index) for index in view.first[: len(view.tensor.shape)]]
        if view.axes:
            block = (self._shadow + self._offset, *self.counts, *self.strides)
            packed = code.call_shared("first_unwritten", _first_unwritten, *block)
            for axis, steps in zip(view.axes, (packed >> 32, packed & 0xFFFFFFFF), strict=True):
                if axis.along is not None:
                    element[axis.along] += steps * axis.step
        lowering.fail(self._op.place, "uninitialized", unwritten_message(view.tensor), element)

    def mark_written(self) -> None:
        lowering, tensor = self._lowering, self._view.tensor
        with self._code.when(self._shadow.differs(0)):
            if self._view.axes:
                _count_writes(lowering, tensor, self._visit_shadow("mark_written", _mark_written))
            else:
                mark_run_written(lowering, tensor, self._shadow + self._offset, 1)

    def _visit_shadow(self, name: str, visit: Callable[[Reg, int], Reg]) -> Reg:
        """The sum of `visit(address, lanes)` over the shadow bytes."""
        width = self._view.shape[1]
        lanes = min(1 << max(width.bit_length() - 1, 0), VECTOR_BYTES) if type(width) is int else 16

        def body(
            code: Function, first: Reg, rows: Reg, columns: Reg, down: Reg, across: Reg
        ) -> Reg:
            rows, columns, down, across = _densest_last(rows, columns, down, across)
            total = code.variable(code.constant(0))
            in_vectors = across.equals(1).select(columns & -lanes, 0)
            with code.loop(rows) as row:
                start = first + row * down
                with code.loop(in_vectors, lanes) as column:
                    total.set(total.get() + visit(start + column, lanes))
                with code.loop(columns, start=in_vectors) as column:
                    total.set(total.get() + visit(start + column * across, 1))
            return total.get()

        block = (self._shadow + self._offset, *self.counts, *self.strides)
        return self._code.call_shared(f"{name}_{lanes}", body, *block)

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

    def load_cached(self) -> Reg:
        return self._code.load(self._in_cache()[0], self._view.dtype)

    def store_cached(self, value: Reg) -> None:
        code = self._code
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

        def by_rows() -> None:
            with code.loop(rows) as row:
                ends = [on_chip + row * pitch, first + row * down]
                code.copy_bytes(ends[not to_chip], ends[to_chip], columns * self._view.dtype.size)

        is_packed = self.strides[1].equals(1)
        code.either(is_packed, by_rows, lambda: self.copy_strided(on_chip, pitch, to_chip))

    def copy_strided(self, on_chip: Reg, pitch: Reg, to_chip: bool) -> None:
        size = self._view.dtype.size
        ends = [(on_chip, pitch, self._code.constant(size)), (*self.rows(), self.strides[1] * size)]
        body = functools.partial(_copy_strided, UNSIGNED[size * 8])
        operands = (*self.counts, *ends[not to_chip], *ends[to_chip])
        self._code.call_shared(f"copy_strided_{size}", body, *operands)


def unwritten_message(tensor: ir.Tensor, remedy: str | None = None) -> str:
    """A template that takes the element's index."""
    remedy = remedy or "Write it first, or make the tensor with `dev.zeros` or `fill=`."
    return (
        f"it reads `{tensor.name}[{', '.join(['{}'] * len(tensor.shape))}]`, which nothing has "
        f"written. {remedy}"
    )


def mark_run_written(lowering: Lowering, tensor: ir.Tensor, shadow: Reg, length: int) -> None:
    _count_writes(lowering, tensor, _mark_written(shadow, length))


def _count_writes(lowering: Lowering, tensor: ir.Tensor, changed: Reg) -> None:
    counter = lowering.argument(tensor.slot) + offset_of(abi.TensorDescriptor, "newly_written")
    lowering.code.store(counter, lowering.code.load(counter, I64) + changed)


def _copy_strided(word: DType, code: Function, rows: Reg, columns: Reg, *ends: Reg) -> None:
    """Works down narrow strips, so that a transposed side uses its cache lines up in turn."""
    target, target_down, target_across, source, source_down, source_across = ends
    in_strips = columns & -_STRIP
    for start, stop, width in ((code.constant(0), in_strips, _STRIP), (in_strips, columns, 1)):
        with code.loop(stop, width, start) as column, code.loop(rows) as row:
            to = target + row * target_down + column * target_across
            origin = source + row * source_down + column * source_across
            for k in range(width):
                code.store(to + target_across * k, code.load(origin + source_across * k, word))


def _densest_last(rows: Reg, columns: Reg, down: Reg, across: Reg) -> tuple[Reg, Reg, Reg, Reg]:
    """The block, transposed if that makes the inner loop's steps shorter."""
    swap = (down < across) & (rows > 1)
    return (
        swap.select(columns, rows),
        swap.select(rows, columns),
        swap.select(across, down),
        swap.select(down, across),
    )


def _count_unwritten(address: Reg, lanes: int) -> Reg:
    return address.code.load(address, U8, lanes).equals(UNWRITTEN).count()


def _mark_written(address: Reg, lanes: int) -> Reg:
    states = address.code.load(address, U8, lanes)
    address.code.store(address, states.like(WRITTEN))
    return states.differs(WRITTEN).count()


def _first_unwritten(
    code: Function, first: Reg, rows: Reg, columns: Reg, down: Reg, across: Reg
) -> None:
    """Returns its row in the high 32 bits, and its column in the low."""
    with code.loop(rows) as row, code.loop(columns) as column:
        state = code.load(first + row * down + column * across, U8)
        with code.when(state.equals(UNWRITTEN)):
            code.leave(f"ret {row << 32 | column}")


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
