"""What the host's Python code tells its native code. `Object` is a Python object's address."""

from typing import Annotated

from runtime.board import Board
from runtime.journal import Journal
from runtime.limits import MAX_RANK
from runtime.records import I32, I64, U32, Array, Inline, Record, record

Object = I64

TENSOR, INT, FLOAT, BOOL, CONST, NUMBER = range(6)  # a NUMBER is an INT or a FLOAT, by its type
ANY = -1
TASK_ID_BITS = 44  # a handle is a task's id, under its device's serial number


@record
class Guard(Record):
    """What a variant requires of one argument."""

    kind: I32
    access: I32
    dtype: I32  # a code, or ANY
    rank: I32  # or ANY
    shape: Annotated[Array[I64], Inline(MAX_RANK)]  # each an extent, or ANY
    constant: Object
    default: Object  # for an argument that is left out


@record
class CapturedValue(Record):
    holder: Object
    name: Object
    value: Object


@record
class Variant(Record):
    """One way to run a kernel. `orchestrator.launch.families` links them."""

    # Only a group's first variant has these two.
    next_group: "Variant"
    by_fingerprint: Object  # a dict of variants' addresses; null if this is the group's only one
    next_alike: "Variant"  # with the same fingerprint
    callable: I64
    tensor_count: I64
    scalar_count: I64
    sync_start: I64
    is_simt: I64  # it is launched with `threads`
    core_count: I64  # the most blocks that can start together
    required: I64  # arguments, since the last ones may have defaults
    guard_count: I64
    guards: Array[Guard]
    capture_count: I64
    plain_capture_count: I64  # the first ones, which no property computes
    captures: Array[CapturedValue]


@record
class LaunchState(Record):
    """Where submissions go: the device's ring, or a recording."""

    board: Board
    ring: I64  # an address
    ring_mask: I64
    recording: I64  # the AICPU is not told
    journal: Journal  # if one is kept
    open: I64
    diverted: I64  # submits go to a recording, by way of Python
    open_manual_scopes: I64  # in any thread
    scope_variable: Object  # the ContextVar that holds the caller's innermost scope
    host_event: U32  # see `Submission`
    serial: I64
    submitted: I64
    submitted_bytes: I64
    # The ring has room up to here, as of the last time that Python looked.
    task_limit: I64
    byte_limit: I64
    predicate: Annotated[Guard, Inline()]
    variants: Object  # a dict from a weak reference to a kernel, to its first group's address
    site_codes: Object  # a dict that keeps submitting code objects alive, by their ids
    last_site_code: Object
    int_types: Object  # sets of the types whose conversion runs no Python code
    float_types: Object
    tensor_type: Object
    task_type: Object
    view_name: Object
    key_name: Object
    manual_id_name: Object
    int_type: Object
    float_type: Object
    str_type: Object
    tuple_type: Object
    list_type: Object
    dict_type: Object
    true: Object
    false: Object
    none: Object
