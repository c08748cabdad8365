"""One kernel running as many blocks."""

from aicore_sim.lang.values import outside_kernel


class Position:
    """A coordinate of the launch, which only a running kernel knows."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"pl.{self.name}"

    @property
    def x(self) -> int:
        """Along the first axis, which is the only one of a tile kernel."""
        raise outside_kernel(f"pl.{self.name}.x")

    @property
    def y(self) -> int:
        """Along the second axis."""
        raise outside_kernel(f"pl.{self.name}.y")

    @property
    def z(self) -> int:
        """Along the third axis."""
        raise outside_kernel(f"pl.{self.name}.z")


block_idx = Position("block_idx")
"""`block_idx.x` is this block's number, from 0."""

grid_dim = Position("grid_dim")
"""`grid_dim.x` is the number of blocks in the task."""


def sync_all() -> None:
    """Wait until every block of the task is here. What they stored before is then visible."""
    raise outside_kernel("pl.sync_all")
