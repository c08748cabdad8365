"""Finds `data-race` and `false-sharing` between cores, by happens-before.

A core logs its accesses privately, and enters them in the history before it lets any other core
go on. So an access is always entered after all those that happen before it, and only has to be
compared with the ones already there.

events      the happens-before graph, and the lock on the history
visit       a core's own state while it enters accesses
accesses    an element's list of accesses, and whether a new one races with any
planes      from a range of GM to its elements' lists
scattered   the same for single elements
values      what was last written, for the writes of identical bits
verdicts    recording a race, and what it spoils
host        whether the host's access to a window races with another rank's

`runtime.aicpu.watching` and `lineage` add the order between tasks, and `race_losses` fails them.
`aicore_sim.core.access_log` and `ordering` are the cores' side, and `orchestrator.races` is the
host's.
"""
