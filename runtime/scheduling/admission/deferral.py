"""When a waiting request is better off letting the prompts in flight go on first."""

from collections.abc import Collection

from radix.sequence import pending_checkpoints
from radix.tokens import WIDTH
from runtime.scheduling.state import RunningRequest, Ticket

WORTH_WAITING_TOKENS = 16  # a request waits for a prefix in flight if that saves it this many tokens
_OVERTAKE_FACTOR = 4  # a prompt need not queue behind one that has more than this many times its work left


def is_step_full(ticket: Ticket, hit: int, prefilling: Collection[RunningRequest], step_tokens: int) -> bool:
    """Is the next step full without it?"""
    own_work = len(ticket.key) // WIDTH - hit
    others_work = [run.num_unplanned for run in prefilling]
    work_ahead = sum(work for work in others_work if 0 < work <= _OVERTAKE_FACTOR * own_work)
    return work_ahead >= step_tokens


def is_prefix_in_flight(ticket: Ticket, hit: int, prefilling: Collection[RunningRequest]) -> bool:
    """Is some run about to publish what it would compute?"""
    return any(_will_publish_for(run, ticket, hit) for run in prefilling)


def _will_publish_for(run: RunningRequest, ticket: Ticket, hit: int) -> bool:
    """Would waiting for this run give the ticket a longer hit, or an entry to read?"""
    theirs = run.ticket.claim.scope
    ours = ticket.claim.scope
    if not run.ticket.stores or run.sequence.flushed:
        return False
    if theirs.namespace != ours.namespace or theirs.public_length != ours.public_length:
        return False
    for length, num_compared in _lengths_worth_waiting_for(run, ticket, hit):
        is_shared = theirs.tenant == ours.tenant or length <= ours.public_length
        if is_shared and length > run.sequence.committed:
            # A public prefix is compared whole. Otherwise the wait would tell how much of a guess was right.
            prefix = ticket.key[: max(num_compared, ours.public_length) * WIDTH]
            if run.ticket.key.startswith(prefix):
                return True
    return False


def _lengths_worth_waiting_for(run: RunningRequest, ticket: Ticket, hit: int) -> list[tuple[int, int]]:
    """The hits that would be a real gain, and each entry that the run is about to lease.

    Each comes with how many tokens the two prompts must share for it.
    """
    lengths = []
    claim = ticket.claim
    max_hit = ticket.max_hit_after(run.ticket)
    if hit < max_hit:
        longer_hit = max(hit + WORTH_WAITING_TOKENS, claim.scope.public_length)
        longer_hit = min(longer_hit, max_hit)
        checkpoints = pending_checkpoints(run.sequence)
        for position in [longer_hit] if checkpoints is None else checkpoints:
            if longer_hit <= position <= max_hit:
                needs_a_score = position > ticket.max_hit
                lengths.append((position, position + needs_a_score))
    if claim.breakpoints and not ticket.admitted:
        last_breakpoint = claim.breakpoints[-1].position
        writes = [point.position for point in run.ticket.claim.writes]
        lengths += [(position, position) for position in writes if position <= last_breakpoint]
    return lengths
