"""Tells how a request would be admitted now, with no effect. It needs no image's file."""

from radix.contract.billing import public_length
from radix.contract.claims import Claim
from radix.contract.prompt_cache import PromptCache, owed_checkpoints
from radix.tiers.bookkeeping import Tiers
from radix.tokens import WIDTH, Scope
from runtime.scheduling.hits import Hits
from runtime.scheduling.request import Admitted, Request
from runtime.scheduling.state import tokens_by_tier


def probe(contract: PromptCache, tiers: Tiers, request: Request, now: float, *, store: bool) -> Admitted:
    scope = Scope(request.tenant, request.namespace, public_length(request.breakpoints))
    owed = owed_checkpoints(contract, Claim(request.prompt, request.breakpoints, scope), now, store=store)
    max_hit = len(request.prompt) // WIDTH - 1
    hit, parts = Hits(contract.cache, tiers).reach(request.prompt, scope, request.images, max_hit, owed.all)
    usage = contract.probe(
        request.prompt, request.breakpoints, now=now, tenant=request.tenant, namespace=request.namespace, store=store
    )
    return Admitted(request.id, hit, usage, tokens_by_tier(parts, hit))
