"""The standard streams."""

import os


def fill_closed_streams() -> None:
    """Or the next file to be opened takes a stream's number, and gets what was meant for that."""
    while (nothing := os.open(os.devnull, os.O_RDWR)) < 3:
        os.set_inheritable(nothing, True)
    os.close(nothing)
