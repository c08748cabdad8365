"""Limits that the record layouts are built around."""

MAX_TENSORS = 32
MAX_SCALARS = 16
MAX_RANK = 5
MAX_SCOPE_DEPTH = 64
MAX_BLOCKS = 65_535
MAX_THREADS = 2_048  # in a block
MAX_PRINT_VALUES = 32
MAX_ELEMENTS = (1 << 32) - 1  # a tensor descriptor holds extents and strides in 32 bits

MAX_CLUSTERS = 64
MAX_WORKERS = MAX_CLUSTERS
MAX_RANKS = 64
MAX_TASK_WINDOW = 1 << 20
MAX_BUFFERS = 1 << 22
MAX_CALLABLES = 1 << 16
FAULT_VALUES = 12  # that a failed check can show in its message
