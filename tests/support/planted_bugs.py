"""Bugs that the simulation must catch, each with the invariant that it breaks.

A bug is planted by wrapping or replacing a method, so it does not depend on how the source is worded. If the method
is renamed, planting fails.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace
from pytest import MonkeyPatch

from radix import PromptCache, RadixCache, Scope, Sequence
from radix.contract import billing
from radix.contract.leases import Leases
from radix.sequence import commit_load, states_of
from radix.states.recurrent import RecurrentStates
from radix.states.window import Window
from radix.tiers.bookkeeping import Tiers
from radix.tiers.copies import Delete, Load
from radix.tiers.recorder import Recorder
from radix.tiers.tier import Tier
from radix.tiers.writer import Writer
from radix.tree.checkpoints import Checkpoints
from radix.tree.index import Index
from radix.tree.nodes import find_hit
from radix.tree.panes import Panes
from runtime.scheduling import batching, image_features, output, scores
from runtime.scheduling.admission import control, hits
from runtime.scheduling.image_encoding import EncoderQueue
from runtime.scheduling.image_features import FeatureStore
from runtime.scheduling.masks import Masked, Masks
from runtime.scheduling.output import Output
from runtime.scheduling.request import Sampled
from runtime.scheduling.room import Room
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.state import RunningRequest, Ticket
from tests.support.fake_images import FEATURES_FIT, IMAGES_ARE_WHOLE
from tests.support.fake_runner import STATE_IS_ITS_OWN, STATE_IS_RIGHT, WINDOW_IS_RIGHT
from tests.support.simulation.images import FEATURES_ARE_ITS_OWN, ONLY_BEYOND_THE_HIT, OWN_BLOCK, WHOLE_HASH, ImageWorld
from tests.support.simulation.world import SCORES_ARE_ITS_OWN, World, WorldWithoutDrafts


class Bug(NamedTuple):
    plant: Callable[[MonkeyPatch], None]
    invariant: str
    disk_faults: list[str] | None  # see `World`; these bring it out sooner
    model: str
    world: type[World]
    first_seed: int  # of the search; few worlds bring out some bugs


BUGS = {}


def breaks(invariant, disk_faults=None, model="dense", world=WorldWithoutDrafts, first_seed=0):
    def register(plant):
        BUGS[plant.__name__] = Bug(plant, invariant, disk_faults, model, world, first_seed)
        return plant

    return register


def instead_of(patch, owner, name):
    """Put the decorated function in place of a method. Its first argument is the real method."""
    real = getattr(owner, name)

    def install(wrong):
        patch.setattr(owner, name, lambda *args, **kwargs: wrong(real, *args, **kwargs))

    return install


@breaks("a row reads only the KV of its own prefix")
def kv_is_published_before_it_is_written(patch):
    @instead_of(patch, Scheduler, "_end_run")
    def _(end_run, scheduler, run):
        run.computed = min(len(run.sequence), len(run.sequence.tokens))  # planned, but perhaps not done
        end_run(scheduler, run)


@breaks("a row reads only the KV of its own prefix")
def the_runner_is_not_told_that_a_commit_changed_the_slots(patch):
    @instead_of(patch, Sequence, "commit")
    def _(commit, sequence, length=None):
        commit(sequence, length)
        return False


@breaks("nothing follows a request's last event")
def a_sample_for_a_finished_request_is_believed(patch):
    @instead_of(patch, Output, "take")
    def _(take, self, step, result, runs, drafts):
        for entry, token in zip(step.sampled.tolist(), result.tokens, strict=True):
            if not runs[entry].live:
                self._report(Sampled(runs[entry].ticket.request.id, token, None))
        return take(self, step, result, runs, drafts)


@breaks("a request that has ended holds no entry or budget")
def an_ended_request_keeps_its_claim(patch):
    @instead_of(patch, Scheduler, "_finish")
    def _(finish, *args, **kwargs):
        with patch.context() as meanwhile:
            meanwhile.setattr(PromptCache, "close", lambda contract, claim: None)
            finish(*args, **kwargs)


@breaks("a row reads only the KV of its own prefix")
def kv_that_overflowed_is_published(patch):
    @instead_of(patch, Scheduler, "_finish")
    def _(finish, scheduler, ticket, reason, *args, **kwargs):
        if reason == "non_finite":
            scheduler._running.runs[ticket.request.id].computed += 1
        finish(scheduler, ticket, reason, *args, **kwargs)


@breaks("the output is that of a run with no cache")
def a_step_does_not_wait_for_the_next_mask(patch):
    patch.setattr(Masks, "sampled", lambda *_: None)


@breaks("a request gets no row until its grammar has compiled")
def a_request_starts_while_its_grammar_compiles(patch):
    patch.setattr(Ticket, "lacks_mask", False)


@breaks("a request that fits is not kept waiting")
def nobody_passes_a_request_that_does_not_fit(patch):
    patch.setattr(control, "_MAX_MISFITS", 1)


@breaks("a large request is not starved", first_seed=250)
def those_who_passed_never_give_way(patch):
    patch.setattr(control, "who_gives_way", lambda *_: [])


@breaks("every slot is in exactly one place")
def a_closed_sequence_loses_a_slot_of_its_tail(patch):
    @instead_of(patch, Sequence, "close")
    def _(close, sequence):
        if len(sequence) > sequence.committed:
            sequence._slots.pop()
        close(sequence)


@breaks("a hit is on what the same owner has stored since the last flush")
def tenants_share_their_paths(patch):
    patch.setattr(Scope, "private", property(lambda scope: (scope.namespace, "a")))


@breaks("nothing can be hit after a flush")
def a_flush_keeps_what_is_in_use(patch):
    patch.setattr(RadixCache, "flush", lambda cache: cache.evict(cache.capacity))


def _scale_ttls(patch, factor):
    @instead_of(patch, Leases, "__init__")
    def _(init, leases, index, ttl_scale):
        init(leases, index, ttl_scale * factor)


@breaks("an entry can be read until its deadline")
def leases_end_early(patch):
    _scale_ttls(patch, 0.9)


@breaks("an entry cannot be read after its deadline")
def leases_end_late(patch):
    _scale_ttls(patch, 1.5)


@breaks("nothing is granted that cannot be kept", disk_faults=[])
def a_lease_leaves_the_device_with_no_copy(patch):
    patch.setattr(Writer, "_hold_until_saved", lambda *args, **kwargs: None)


@breaks("a chunk is not deleted while it is being loaded")
def a_chunk_is_deleted_while_it_is_read(patch):
    @instead_of(patch, Tier, "discard")
    def _(discard, tier, chunk, **options):
        discard(tier, chunk, **options)
        if chunk.num_readers:
            tier._order(Delete(chunk))


@breaks("a row reads only the KV of its own prefix")
def a_failed_load_is_published(patch):
    @instead_of(patch, Tiers, "done")
    def _(done, tiers, order, num_done, seconds, is_late):
        if isinstance(order, Load):
            order.sequence.commit()
        done(tiers, order, num_done, seconds, is_late=is_late)


@breaks("what is billed as read is a hit", disk_faults=["slow"])
def a_slow_load_is_taken_for_damage(patch):
    @instead_of(patch, Tiers, "done")
    def _(done, tiers, order, num_done, seconds, is_late):
        done(tiers, order, num_done, seconds)


@breaks("what is billed as read is a hit")
def a_request_does_not_load_what_it_reads(patch):
    patch.setattr(control.Admission, "_parts_to_load", lambda *_: [])


@breaks("a settled lease survives", disk_faults=["damage"])
def a_lease_comes_back_only_with_all_of_its_kv(patch):
    @instead_of(patch, Tiers, "restore")
    def _(restore, tiers, name, stored, now):
        def is_stored(key, position):
            covering = (chunk for chunk in stored.chunks if chunk.start <= position < len(chunk.key) // 4)
            return any(chunk.key.startswith(key[: (position + 1) * 4]) for chunk in covering)

        whole = [each for each in stored.leases if all(is_stored(each.key, i) for i in range(len(each.key) // 4))]
        restore(tiers, name, stored._replace(leases=whole), now)


@breaks("a settled lease survives", disk_faults=["failures"])
def a_record_that_failed_is_not_sent_again(patch):
    @instead_of(patch, Recorder, "finish_record")
    def _(finish_record, recorder, record, failed):
        finish_record(recorder, record, failed=False)


@breaks("the KV of a settled lease survives", disk_faults=[])
def a_chunk_that_is_leased_after_its_write_is_not_synced(patch):
    @instead_of(patch, Recorder, "start_record")
    def _(start_record, recorder):
        recorder._unsynced.clear()
        start_record(recorder)


@breaks("the KV of a settled lease survives", disk_faults=[])
def a_chunk_is_deleted_before_its_replacement_is_written(patch):
    @instead_of(patch, Writer, "_hold_until_saved")
    def _(hold_until_saved, writer, last, replaces=None):
        hold_until_saved(writer, last)
        if replaces:
            writer.tier.discard(replaces)


@breaks("nothing is granted that cannot be kept", disk_faults=["full"])
def the_budget_ignores_a_full_disk(patch):
    patch.setattr(Tier, "keepable_tokens", lambda tier, budget: budget)


@breaks("a lease whose write failed stays on the device", disk_faults=["failures"], first_seed=26)
def a_lease_whose_write_failed_can_be_evicted(patch):
    patch.setattr(Index, "anchor", lambda index, last: None)


@breaks("leases leave the device room for one longest sequence", disk_faults=["hangs"], first_seed=19)
def every_lease_whose_write_failed_stays_on_the_device(patch):
    @instead_of(patch, Tiers, "_keep_leases_in")
    def _(keep_leases_in, tiers, tier):
        keep_leases_in(tiers, tier)
        tiers._writers[tier.name].anchor_budget = 10**6


@breaks("lost KV is recomputed once", disk_faults=["damage"])
def a_chunk_that_failed_to_load_is_never_written_again(patch):
    failed = set()

    @instead_of(patch, Tier, "set_aside")
    def _(set_aside, tier, chunk):
        if chunk.node:
            failed.add(chunk)  # it still passes for a copy
        else:
            set_aside(tier, chunk)

    @instead_of(patch, Tiers, "_fastest_copy")
    def _(fastest_copy, tiers, node):
        chunk = fastest_copy(tiers, node)
        return None if chunk in failed else chunk


@breaks("nothing waits for a tier that has failed or hangs", disk_faults=["hangs"])
def leased_writes_wait_for_a_disk_that_hangs(patch):
    @instead_of(patch, Writer, "start_writes")
    def _(start_writes, writer):
        if writer.tier.is_writable:
            start_writes(writer)


# States that are stale, shared, or from the wrong position


@breaks(STATE_IS_RIGHT, model="recurrent")
def a_checkpoint_is_published_but_never_written(patch):
    patch.setattr(batching, "_saves", lambda *_, **__: [])


@breaks(STATE_IS_RIGHT, model="recurrent")
def a_checkpoint_is_taken_one_token_early(patch):
    @instead_of(patch, batching, "_saves")
    def _(saves, run, start, end, offset):
        return saves(run, start + 1, end + 1, offset)


@breaks(STATE_IS_ITS_OWN, model="recurrent")
def a_new_sequence_starts_from_what_its_slots_held(patch):
    @instead_of(patch, batching.StepBuilder, "_binding")
    def _(binding, builder, run):
        right = binding(builder, run)
        return right if run.sequence.hit else replace(right, resumes_from=right.state)


@breaks(STATE_IS_RIGHT, model="recurrent")
def a_state_is_kept_though_a_later_step_has_changed_it(patch):
    @instead_of(patch, Scheduler, "_end_run")
    def _(end_run, scheduler, run):
        if run.sequence.hit < run.computed < len(run.sequence):
            states_of(run.sequence).stop_at(run.computed, run.computed)
        end_run(scheduler, run)


@breaks(STATE_IS_RIGHT, model="recurrent")
def a_hit_ends_where_the_kv_does(patch):
    patch.setattr(Checkpoints, "find_hit", lambda checkpoints, *args: find_hit(*args))


@breaks(STATE_IS_ITS_OWN, model="recurrent")
def a_checkpoint_can_be_evicted_before_it_is_read(patch):
    @instead_of(patch, RecurrentStates, "__init__")
    def _(init, states, *args):
        init(states, *args)
        slots = states.source_slots
        states.release_held()
        sources[states] = slots

    sources = {}
    real = RecurrentStates.source_slots.fget
    patch.setattr(RecurrentStates, "source_slots", property(lambda states: sources.get(states) or real(states)))


@breaks(STATE_IS_ITS_OWN, model="recurrent")
def a_sequence_works_on_the_trees_checkpoint(patch):
    @instead_of(patch, batching.StepBuilder, "_binding")
    def _(binding, builder, run):
        right = binding(builder, run)
        return replace(right, state=right.resumes_from) if run.sequence.hit else right


@breaks(STATE_IS_ITS_OWN, model="recurrent")
def two_sequences_get_the_same_state(patch):
    latest = []

    @instead_of(patch, batching.StepBuilder, "_binding")
    def _(binding, builder, run):
        right = binding(builder, run)
        others = [state for other, state in latest if other.live and other.sequence._cache is run.sequence._cache]
        latest[:] = [(run, right.state)]
        return replace(right, state=others[0]) if others else right


@breaks("what is billed as read is a hit", model="recurrent", first_seed=21)
def no_checkpoint_is_loaded_from_a_tier(patch):
    patch.setattr(Tiers, "_find_checkpoint", lambda *_: [])


@breaks("nothing is granted that cannot be kept", disk_faults=[], model="recurrent")
def only_the_kv_is_written_to_the_tiers(patch):
    patch.setattr(Tiers, "_save_checkpoints", lambda *_: None)


# Kept scores


@breaks("prompt logprobs are those of a run with no cache", first_seed=137)
def a_reused_slot_keeps_the_score_of_its_last_token(patch):
    @instead_of(patch, scores.ScoreCache, "keep")
    def _(keep, cache, *args):
        depths = cache._depths.copy()
        keep(cache, *args)
        cache._depths[cache._depths == 0] = depths[cache._depths == 0]


@breaks("prompt logprobs are those of a run with no cache")
def scores_with_fewer_alternatives_will_do(patch):
    @instead_of(patch, scores.ScoreCache, "keep")
    def _(keep, cache, *args):
        keep(cache, *args)
        cache._depths[cache._depths > 0] = 4


@breaks(SCORES_ARE_ITS_OWN)
def tenants_share_their_scores(patch):
    patch.setattr(scores, "_scope", lambda ticket: Scope("all", ticket.request.namespace))


@breaks(SCORES_ARE_ITS_OWN)
def a_flush_spares_the_scores(patch):
    patch.setattr(Scheduler, "flush", lambda scheduler: scheduler.tiers.flush())


# Window slots that were dropped, reused or never written


@breaks(WINDOW_IS_RIGHT, model="window")
def a_window_slides_two_tokens_too_far(patch):
    @instead_of(patch, Window, "trail")
    def _(trail, window, written):
        window._slide(written, written - window._length + 2 * (window._length > 2))


@breaks(WINDOW_IS_RIGHT, model="window")
def a_pane_stays_with_a_slot_that_another_token_gets(patch):
    patch.setattr(Panes, "detach", lambda *_: None)


@breaks(WINDOW_IS_RIGHT, model="window")
def a_sequence_resumes_from_the_window_that_it_found_before_an_eviction(patch):
    @instead_of(patch, batching.StepBuilder, "_binding")
    def _(binding, builder, run):
        right = binding(builder, run)
        prefix = builder, run.sequence.tokens[: run.sequence.hit].tobytes()
        return replace(right, resumes_from=first_found.setdefault(prefix, right.resumes_from))

    first_found = {}


@breaks(WINDOW_IS_RIGHT, disk_faults=["damage"], model="window", first_seed=11)
def a_window_is_published_though_its_load_failed(patch):
    @instead_of(patch, Tiers, "done")
    def _(done, tiers, order, num_done, seconds, is_late):
        if isinstance(order, Load) and num_done < len(order.parts) and order.parts[num_done].start >= order.hit:
            commit_load(order.sequence, order.parts[-1].end)
        done(tiers, order, num_done, seconds, is_late=is_late)


@breaks("what is billed as read is a hit", model="window", first_seed=12)
def no_window_is_loaded_from_a_tier(patch):
    patch.setattr(Tiers, "_find_checkpoint", lambda *_: [])


# Drafts


def _end_with_a_draft(patch, spoil):
    """Call `spoil` in place of the rollback, but only in a request's last step. So the tree alone can show it."""

    @instead_of(patch, Output, "_take_draft")
    def _(take_draft, self, run, draft, result, first):
        samples = result.tokens[first : first + 1 + len(draft)]
        num_kept = output.count_kept(draft, samples, run.params.stop_token_ids)
        with patch.context() as meanwhile:
            if samples[num_kept - 1] in run.params.stop_token_ids and num_kept <= len(draft):
                meanwhile.setattr(RunningRequest, "take_draft", spoil)
            return take_draft(self, run, draft, result, first)


@breaks("a row reads only the KV of its own prefix", world=World)
def the_kv_of_a_rejected_token_is_published(patch):
    def spoil(run, num_kept):
        run.computed += num_kept + 1

    _end_with_a_draft(patch, spoil)


@breaks(STATE_IS_RIGHT, model="recurrent", world=World)
def the_state_after_a_rejected_token_is_published(patch):
    take_draft = RunningRequest.take_draft

    def spoil(run, num_kept):
        states_of(run.sequence).roll_back(0)
        with patch.context() as meanwhile:
            meanwhile.setattr(RecurrentStates, "roll_back", lambda *_: False)
            take_draft(run, num_kept)

    _end_with_a_draft(patch, spoil)


@breaks(STATE_IS_RIGHT, model="recurrent", world=World)
def the_runner_is_not_told_of_a_rollback(patch):
    patch.setattr(batching, "_take_rollbacks", lambda runs: [])


@breaks(WINDOW_IS_RIGHT, model="window", world=World)
def a_window_keeps_a_rejected_token(patch):
    patch.setattr(Window, "roll_back", lambda *_: False)


@breaks("the output is that of a run with no cache", world=World)
def a_draft_goes_on_past_a_stop_token(patch):
    @instead_of(patch, output, "count_kept")
    def _(count_kept, draft, samples, stop_token_ids):
        return count_kept(draft, samples, frozenset())


@breaks("the output is that of a run with no cache", world=World)
def a_draft_is_checked_under_its_first_mask(patch):
    @instead_of(patch, Scheduler, "masked")
    def _(masked, scheduler, id, answer):
        if isinstance(answer, Masked):
            answer = replace(answer, masks=answer.masks[:1] * len(answer.masks))
        masked(scheduler, id, answer)


# Images


@breaks(WHOLE_HASH, world=ImageWorld)
def a_hit_ends_wherever_the_keys_agree(patch):
    patch.setattr(hits, "before_hash", lambda images, position: position)


@breaks("what is billed as read is a hit", world=ImageWorld, first_seed=4)
def a_breakpoint_stays_inside_a_hash(patch):
    patch.setattr(billing, "_before_hashes", lambda point, *_: point)


@breaks(ONLY_BEYOND_THE_HIT, disk_faults=[], world=ImageWorld)
def an_image_that_a_tier_has_is_encoded(patch):
    patch.setattr(control.Admission, "_final_hit", lambda self, ticket, parts: self.hit(ticket, []))


@breaks(FEATURES_FIT, world=ImageWorld)
def an_image_that_the_hit_has_entered_gets_no_features(patch):
    @instead_of(patch, batching, "_features")
    def _(features_of, run, start, end, offset):
        is_inside = any(image.start < run.sequence.hit < image.end for image in run.ticket.request.images)
        return [] if is_inside else features_of(run, start, end, offset)


@breaks(IMAGES_ARE_WHOLE, model="window", world=ImageWorld, first_seed=2)
def a_chunk_ends_inside_an_image_that_is_seen_whole(patch):
    patch.setattr(Room, "fit", lambda room, chunks, num_decodes: chunks)


@breaks(FEATURES_ARE_ITS_OWN, world=ImageWorld)
def namespaces_share_their_features(patch):
    @instead_of(patch, image_features, "PictureKey")
    def _(key, tenant, namespace, digest):
        return key(tenant, "", digest)


@breaks(FEATURES_ARE_ITS_OWN, world=ImageWorld)
def a_flush_spares_the_features(patch):
    patch.setattr(FeatureStore, "flush", lambda store: None)


@breaks(OWN_BLOCK, world=ImageWorld, first_seed=7)
def every_request_is_told_the_block_of_the_first(patch):
    @instead_of(patch, EncoderQueue, "_fail")
    def _(fail, images, picture, name, error):
        first = next(iter(picture.holders.values()), None)
        picture.holders = dict.fromkeys(picture.holders, first)
        fail(images, picture, name, error)


@breaks("a request that has ended holds no features", world=ImageWorld)
def a_request_that_ends_in_its_prompt_keeps_its_features(patch):
    @instead_of(patch, EncoderQueue, "release")
    def _(release, images, ticket):
        if images.is_in_line(ticket) or not ticket.num_prefilled:
            release(images, ticket)


@breaks("every request ends", world=ImageWorld, first_seed=9)
def no_request_is_exempt_from_the_bound_on_features(patch):
    never_set = property(lambda queue: None, lambda queue, ticket: None)
    patch.setattr(EncoderQueue, "_exempt", never_set, raising=False)
