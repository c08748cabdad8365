"""Judges one pair of conflicting claims for a proof (see `proofs`)."""

from runtime.aicpu.regions import covers
from runtime.aicpu.state import Entry, Proof
from runtime.history import EVENTS
from runtime.native.functions import native
from runtime.races.events import precedes


@native
def judge(proof: Proof, earlier: Entry, claim: Entry) -> None:
    if proof.holds:
        proof.holds = precedes(proof.order, earlier.node.event, claim.node.event, EVENTS)
    if claim.is_loaded:
        earlier.has_unread_values &= not covers(claim.region, earlier.region)
    elif earlier.has_unread_values:
        # A later write could race with the earlier one alone, if their bits differ. Were the bits
        # read, it would race with that read as well.
        proof.may_skip_logs = False
