"""Global memory, rings, the tensormap, the scheduler, settings and errors."""
