"""The AICPU's native code, in the order that a task meets it.

`loop` takes submissions from the ring. `tensormap` compares their `regions` to add edges to the
`graph`. `dispatch` gives ready tasks to cores, `reports` hears back, and `completion` releases
what waited, or leaves `failures` behind. All of it works on the records of `state`.
"""
