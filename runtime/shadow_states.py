"""What the shadow byte of a GM element says about it."""

UNWRITTEN = 0
WRITTEN = 1
# From here up, a task that should have written the element failed. The failure's *mark* is its
# number plus this.
FIRST_FAILURE_MARK = 2
# Stands for this mark and all higher ones, which only the AICPU can tell apart.
WIDE_MARK = 255
