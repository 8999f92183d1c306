"""Carries out the front's commands between two steps, and answers them."""

import logging
import time
from collections.abc import Callable

from msgspec import Raw, msgpack

from radix.cache import count_checkpoint_slots, count_checkpoints
from radix.contract.memory import memory_of
from radix.contract.prompt_cache import set_quotas
from runtime import wire
from runtime.routing.paths import holdings_of
from runtime.scheduling.scheduler import Scheduler

log = logging.getLogger("radixserve")


def reply(channel: wire.Channel, value: object = None, error: str | None = None) -> None:
    channel.send(wire.Reply(Raw(msgpack.encode(value)), error))


def send_events(channel: wire.Channel, scheduler: Scheduler) -> None:
    events = scheduler.take_events()
    if events:
        channel.send(wire.Events(events))


def carry_out(
    command: wire.Command, channel: wire.Channel, scheduler: Scheduler, roll_call: Callable[[], None]
) -> None:
    now = time.monotonic()
    scheduler.contract.expire(now)
    match command:
        case wire.Abort(id, num_output_tokens):
            scheduler.abort(id, num_output_tokens)
            send_events(channel, scheduler)  # so that they arrive ahead of the reply to any later command
        case wire.QueuePrewarm(prewarm):
            scheduler.prewarms.add(prewarm)
        case wire.Ping():
            roll_call()  # waits for the ranks, so that one that is stuck while idle is found too
            channel.send(wire.Pong())
        case wire.Submit():
            for request in command.requests():
                scheduler.submit(request, now)
            send_events(channel, scheduler)  # so that a refusal arrives ahead of the reply
            reply(channel)
        case wire.Probe(request):
            reply(channel, scheduler.probe(request, now))
        case wire.GetStats():
            reply(channel, _stats(scheduler))
        case wire.GetTree(tenant):
            reply(channel, scheduler.cache.view(tenant))
        case wire.GetMemory(tenant, reply_opener):
            reply(channel, memory_of(scheduler.contract, tenant, reply_opener))
        case wire.GetHoldings():
            reply(channel, holdings_of(scheduler.contract, now))
        case wire.Flush():
            scheduler.flush()
            reply(channel)
        case wire.GetFlushState():
            reply(channel, scheduler.tiers.flush_state)
        case wire.Release(tenant):
            scheduler.prewarms.drop(tenant)
            reply(channel, scheduler.contract.release(tenant))
        case wire.SetQuotas(quotas):
            set_quotas(scheduler.contract, quotas)
            reply(channel)
        case wire.Check():
            reply(channel, error=_broken_invariant(scheduler))


def _broken_invariant(scheduler: Scheduler) -> str | None:
    try:
        scheduler.check()
    except AssertionError as error:
        log.exception("an invariant is broken")
        return f"an invariant is broken: {error}"
    return None


def _stats(scheduler: Scheduler) -> wire.Stats:
    waiting_tokens, waiting_uncached_tokens = scheduler.count_waiting_tokens()
    cache = scheduler.cache
    return wire.Stats(
        **cache.stats()._asdict(),
        available=cache.available,
        budget_tokens=scheduler.contract.budget_tokens,
        running=scheduler.num_running,
        waiting=scheduler.num_waiting,
        waiting_tokens=waiting_tokens,
        waiting_uncached_tokens=waiting_uncached_tokens,
        computed_tokens=scheduler.computed_tokens,
        evicted_tokens=cache.evicted_tokens,
        retractions=scheduler.num_retractions,
        scored_tokens=scheduler.num_scored_tokens,
        prewarmed_tokens=scheduler.prewarms.computed_tokens,
        encoded_images=scheduler.images.num_encoded,
        drafted_tokens=scheduler.speculation.drafted_tokens,
        accepted_draft_tokens=scheduler.speculation.accepted_tokens,
        draft_steps=scheduler.speculation.num_drafts,
        tiers=[wire.TierStats(*tier) for tier in scheduler.tiers.stats()],
        checkpoints=wire.CheckpointStats(count_checkpoints(cache), count_checkpoint_slots(cache)),
    )
