"""Teaches numba the records of `runtime.records`: a record is a pointer with named fields.

Every integer field reads as an int64, so mixed widths never promote to float. Nothing is
bounds-checked, and a null pointer is false.
"""

import ctypes
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.imputils import lower_cast, lower_constant
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global, signature
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
)

from runtime.records import ArrayOf, Record, fields, is_number

WORD = ir.IntType(64)
POINTER = ir.IntType(8).as_pointer()


class _Null:
    pass


NULL: Any = _Null()


class Pointer(types.Type):
    """Points at a record class or an `ArrayOf`. NULL's target is None."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Pointer({target})")

    def can_convert_from(self, context: Any, other: Any) -> Any:
        return Conversion.safe if other == Pointer(None) else None


class Layout(types.Dummy):
    """A record class, passed as a value: the `Edge` of `at(Edge, address)`."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Layout({target})")


register_model(Pointer)(models.OpaqueModel)
register_model(Layout)(models.OpaqueModel)
typeof_impl.register(_Null)(lambda value, context: Pointer(None))
typeof_impl.register(type(Record))(lambda value, context: Layout(value))
lower_constant(Pointer)(lambda context, builder, type_, value: POINTER(None))
lower_cast(Pointer, Pointer)(lambda context, builder, source, wanted, value: value)


def type_of(target: Any) -> Any:
    return types.int64 if is_number(target) else Pointer(target)


def _offset(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [offset], inbounds=True)


def _slot(builder: Any, address: Any, target: Any) -> Any:
    stored = ir.IntType(8 * ctypes.sizeof(target)) if is_number(target) else POINTER
    return builder.bitcast(address, stored.as_pointer())


def _load(builder: Any, address: Any, target: Any, ordered: bool = False) -> Any:
    slot = _slot(builder, address, target)
    value = builder.load_atomic(slot, "acquire", 8) if ordered else builder.load(slot)
    if not is_number(target):
        return value
    signed = target(-1).value < 0
    return builder.sext(value, WORD) if signed else builder.zext(value, WORD)


def _store(builder: Any, address: Any, target: Any, value: Any, ordered: bool = False) -> None:
    slot = _slot(builder, address, target)
    if ordered:
        builder.store_atomic(value, slot, "release", 8)
    else:
        builder.store(builder.trunc(value, slot.type.pointee) if is_number(target) else value, slot)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = Pointer

    def generic_resolve(self, pointer: Pointer, name: str) -> Any:
        field = pointer.target and fields(pointer.target).get(name)  # NULL, until it is unified
        return field and type_of(field.target)


@lower_getattr_generic(Pointer)
def _get_field(context: Any, builder: Any, pointer: Pointer, value: Any, name: str) -> Any:
    field = fields(pointer.target)[name]
    address = _offset(builder, value, WORD(field.offset))
    return address if field.inline else _load(builder, address, field.target, field.ordered)


@lower_setattr_generic(Pointer)
def _set_field(context: Any, builder: Any, call: Any, args: Any, name: str) -> None:
    field = fields(call.args[0].target)[name]
    if field.inline:
        raise TypeError(f"`{name}` is stored in place: assign to its parts")
    value = context.cast(builder, args[1], call.args[1], type_of(field.target))
    _store(
        builder, _offset(builder, args[0], WORD(field.offset)), field.target, value, field.ordered
    )


def _item_of(array: Any) -> Any:
    return array.target.item if isinstance(getattr(array, "target", None), ArrayOf) else None


@infer_global(operator.getitem)
class _GetItemType(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        item = _item_of(args[0])
        return item and signature(type_of(item), args[0], types.int64)


@infer_global(operator.setitem)
class _SetItemType(AbstractTemplate):
    def generic(self, args: Any, keywords: Any) -> Any:
        item = _item_of(args[0])
        return signature(types.none, args[0], types.int64, types.int64) if is_number(item) else None


def _item_address(builder: Any, item: Any, args: Any) -> Any:
    return _offset(builder, args[0], builder.mul(args[1], WORD(ctypes.sizeof(item))))


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _get_item(context: Any, builder: Any, call: Any, args: Any) -> Any:
    item = _item_of(call.args[0])
    address = _item_address(builder, item, args)
    return _load(builder, address, item) if is_number(item) else address


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Integer)
def _set_item(context: Any, builder: Any, call: Any, args: Any) -> None:
    item = _item_of(call.args[0])
    _store(builder, _item_address(builder, item, args), item, args[2])


def _define_test(function: Any, operands: int, comparison: str) -> None:
    """Compare two pointers, or one with null."""

    @infer_global(function)
    class Type(AbstractTemplate):
        def generic(self, args: Any, keywords: Any) -> Any:
            pointers = all(isinstance(arg, Pointer) for arg in args)
            return signature(types.boolean, *args) if pointers and len(args) == operands else None

    @lower_builtin(function, *[Pointer] * operands)
    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        return builder.icmp_unsigned(comparison, *(*args, POINTER(None))[:2])


_define_test(bool, 1, "!=")
_define_test(operator.not_, 1, "==")
_define_test(operator.eq, 2, "==")
_define_test(operator.ne, 2, "!=")


@intrinsic
def at(context: Any, layout: Layout, address: Any) -> Any:
    """The record at an address."""
    call = Pointer(layout.target)(layout, types.int64)
    return call, lambda context, builder, call, args: builder.inttoptr(args[1], POINTER)


@intrinsic
def array_at(context: Any, layout: Layout, address: Any) -> Any:
    """Consecutive records from an address on."""
    call = Pointer(ArrayOf(layout.target))(layout, types.int64)
    return call, lambda context, builder, call, args: builder.inttoptr(args[1], POINTER)


def _define_numbers_at(item: Any) -> Any:
    @intrinsic
    def numbers_at(context: Any, address: Any) -> Any:
        call = Pointer(ArrayOf(item))(types.int64)
        return call, lambda context, builder, call, args: builder.inttoptr(args[0], POINTER)

    return numbers_at


bytes_at = _define_numbers_at(ctypes.c_uint8)
uint16s_at = _define_numbers_at(ctypes.c_uint16)
uint32s_at = _define_numbers_at(ctypes.c_uint32)
words_at = _define_numbers_at(ctypes.c_int64)


@intrinsic
def address_of(context: Any, pointer: Pointer) -> Any:
    call = types.int64(pointer)
    return call, lambda context, builder, call, args: builder.ptrtoint(args[0], WORD)


@intrinsic(prefer_literal=True)
def field_address(context: Any, pointer: Pointer, name: Any) -> Any:
    offset = WORD(fields(pointer.target)[name.literal_value].offset)
    call = types.int64(pointer, name)
    return call, lambda context, builder, call, args: builder.add(
        builder.ptrtoint(args[0], WORD), offset
    )


@intrinsic
def size_of(context: Any, layout: Layout) -> Any:
    return types.int64(layout), lambda *_: WORD(ctypes.sizeof(layout.target))


@intrinsic
def on_stack(context: Any, layout: Layout) -> Any:
    """An uninitialised record that lasts until the calling function returns."""

    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        words = ir.ArrayType(WORD, -(-ctypes.sizeof(layout.target) // 8))
        with builder.goto_entry_block():
            return builder.bitcast(builder.alloca(words), POINTER)

    return Pointer(layout.target)(layout), lower


@intrinsic
def copy_record(context: Any, destination: Pointer, source: Pointer) -> Any:
    def lower(context: Any, builder: Any, call: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, args[0], args[1], WORD(ctypes.sizeof(source.target)), 1)

    return types.none(source, source), lower
