"""Judges one pair of conflicting claims for a proof (see `proofs`)."""

from runtime.aicpu.regions import covers
from runtime.aicpu.state import Entry, Proof
from runtime.history import EVENTS
from runtime.native.functions import native
from runtime.races.events import join, precedes

_GLANCE = 32  # steps of a search


@native
def judge(proof: Proof, earlier: Entry, claim: Entry) -> None:
    order, first, second = proof.order, earlier.node.event, claim.node.event
    if proof.holds and not precedes(order, first, second, _GLANCE):
        proof.holds = precedes(order, first, second, EVENTS)
        # Or each link of a chain that reads one early result would search the whole chain.
        if order.event_count < EVENTS // 2:
            proof.short_cuts = join(order, proof.short_cuts, first)
    if claim.is_loaded:
        earlier.has_unread_values &= not covers(claim.region, earlier.region)
    elif earlier.has_unread_values:
        # A later write could race with the earlier one alone, if their bits differ. Were the bits
        # read, it would race with that read as well.
        proof.may_skip_logs = False
