"""Showing a run; see docs/tracing.md.

A `journal` of the submissions gives the `task_graph`, and from that the dependencies that are
`missed` by simpler. With the cores' times it gives the `timeline`. The `tracer` puts these in the
`folder`, as a `graph_file`, a `perfetto` trace and a `page`, which name tensors by their `regions`.
All of it works on `columns`, which `rows` turns into text.
"""
