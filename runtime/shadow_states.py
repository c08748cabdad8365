"""What the shadow byte of a GM element says about it."""

UNWRITTEN = 0
WRITTEN = 1
# From here up, a task that should have written the element failed, and the byte says which.
FIRST_FAILURE_MARK = 2
FAILURE_MARKS = 256 - FIRST_FAILURE_MARK
