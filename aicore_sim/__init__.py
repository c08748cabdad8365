"""The kernel language, its compiler, and the simulated AICores that run its code."""
