"""The exit statuses of our commands and jobs, and the exception that carries one."""

FAILED = 1
BAD_USAGE = 2
NOT_STARTED = 75
SUPERVISOR_FAILED = 125
INTERRUPTED = 130  # or cancelled in the queue
KILLED = 137
BROKEN_PIPE = 141
TERMINATED = 143


class Refusal(Exception):
    """What was asked for was not begun. `status` is what the command exits with."""

    def __init__(self, cause: object, status: int = BAD_USAGE) -> None:
        super().__init__(cause)
        self.status = status
