"""Each core runs on a stack of its own, so it can stop in the middle of a kernel.

Starting is a plain call on the other stack. A block that runs to its end, as nearly all do, never
pays for a real switch, and a failed one needs no clearing up: its stack is simply not resumed.
"""

import mmap

from runtime.native.functions import assembly, native
from runtime.native.system import mprotect, reserve_pages

_GUARD_BYTES = 256 * mmap.PAGESIZE

_X86_KEPT = ("rbp", "rbx", "r12", "r13", "r14", "r15")
_X86_SAVE = "".join(f"pushq %{name}\n" for name in _X86_KEPT) + "movq %rsp, (%rdi)\n"
_X86_RESTORE = "".join(f"popq %{name}\n" for name in reversed(_X86_KEPT)) + "retq\n"

_ARM_KEPT = [f"x{n}, x{n + 1}" for n in range(19, 31, 2)] + [
    f"d{n}, d{n + 1}" for n in range(8, 16, 2)
]
_ARM_SAVE = (
    "".join(f"stp {pair}, [sp, #-16]!\n" for pair in _ARM_KEPT) + "mov x9, sp\nstr x9, [x0]\n"
)
_ARM_RESTORE = "".join(f"ldp {pair}, [sp], #16\n" for pair in reversed(_ARM_KEPT)) + "ret\n"


@assembly(
    x86_64=f"""{_X86_SAVE}
        movq %rdi, %rbx
        movq %rsi, %rsp
        movq %rcx, %rdi
        callq *%rdx
        movq (%rbx), %rsp
        {_X86_RESTORE}""",
    aarch64=f"""{_ARM_SAVE}
        mov x19, x0
        mov sp, x1
        mov x0, x3
        blr x2
        ldr x9, [x19]
        mov sp, x9
        {_ARM_RESTORE}""",
)
def fiber_start(save_at: int, stack_top: int, function: int, argument: int) -> None:
    """Call `function(argument)` on another stack. It returns to whatever was last saved."""


@assembly(
    x86_64=f"{_X86_SAVE}movq %rsi, %rsp\n{_X86_RESTORE}",
    aarch64=f"{_ARM_SAVE}mov sp, x1\n{_ARM_RESTORE}",
)
def fiber_switch(save_at: int, stack_pointer: int) -> None:
    """Save the caller's stack pointer, and go on where another was saved."""


@native
def new_stack(size: int) -> int:
    """The top of a stack whose overflow faults."""
    bottom = reserve_pages(_GUARD_BYTES + size)
    mprotect(bottom, _GUARD_BYTES, 0)
    return bottom + _GUARD_BYTES + size
