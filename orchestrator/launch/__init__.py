"""From `Device.submit` to a record in the ring.

`orchestrator.native.enqueue` matches a call against the kernel's loaded `variants`, and writes the
record. When it declines, `launcher` finds out why: it refuses the `arguments`, waits for room in
the ring, or compiles a new variant, and then tries again.
"""
