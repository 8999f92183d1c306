"""When a waiting request is better off letting the prompts in flight go on first."""

from collections.abc import Collection

from radix.tokens import WIDTH
from runtime.scheduling.state import RunningRequest, Ticket

_WORTH_WAITING_TOKENS = 16  # a request waits for a prefix in flight if that saves it so many tokens
_OVERTAKE_FACTOR = 4  # a prompt need not queue behind one that has this many times its work left


def should_wait(ticket: Ticket, hit: int, prefilling: Collection[RunningRequest], step_tokens: int) -> bool:
    """Is the next step full without it, or is some run about to publish what it would compute?"""
    rivals = _OVERTAKE_FACTOR * (len(ticket.key) // WIDTH - hit)
    backlog = sum(work for run in prefilling if 0 < (work := run.num_unplanned) <= rivals)
    return backlog >= step_tokens or any(_leads(run, ticket, hit) for run in prefilling)


def _leads(run: RunningRequest, ticket: Ticket, hit: int) -> bool:
    theirs, ours = run.ticket.claim, ticket.claim
    namespace, public = ours.scope.namespace, ours.scope.public_length
    if not run.ticket.stores or run.sequence.flushed:
        return False
    if (theirs.scope.namespace, theirs.scope.public_length) != (namespace, public):
        return False
    # The lengths that a wait would bring within reach: a longer hit, or an entry that is still to be leased.
    goals = [min(max(hit + _WORTH_WAITING_TOKENS, public), ticket.max_hit)] if hit < ticket.max_hit else []
    if ours.breakpoints and not ticket.admitted:
        goals += [point.position for point in theirs.writes if point.position <= ours.breakpoints[-1].position]
    if theirs.scope.tenant != ours.scope.tenant:
        goals = [goal for goal in goals if goal <= public]
    return any(
        goal > run.sequence.committed and run.ticket.key.startswith(ticket.key[: max(goal, public) * WIDTH])
        for goal in goals
    )
