"""The AICPU's native code, in the order that a task meets it.

`loop` takes submissions from the ring. `ordering` adds their edges to the `graph`, asking the
`tensormap`, which compares `regions`. `dispatch` gives ready tasks to free `cores`, `reports` hears
back, and `completion` releases what waited, or leaves `failures` behind. `commands`, `predicates`
and `replay` are what the AICPU does without a core. All of it works on the records of `state`.

`snapshots` tell the host what waits for what. `hindsight` and `reduction` study a whole run.
"""
