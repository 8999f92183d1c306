"""Gives each job its `Admission`: the bill, with the miss and the loss that `runtime.diagnosis` finds for it.

The server runs this on real requests, and `explain` on bodies from a file.
"""

from dataclasses import dataclass

from radix.contract.billing import Breakpoint
from runtime.config import Config
from runtime.diagnosis.losses.finder import Diagnosis, LossFinder
from runtime.diagnosis.losses.turns import NewTurn, new_turn
from runtime.diagnosis.misses.finder import MissFinder
from runtime.diagnosis.misses.profile import PromptProfile, profile_of
from runtime.diagnosis.subject import Subject
from runtime.front.generation import Record
from runtime.front.job import Admission, Job
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Conversation, Prompt
from runtime.scheduling.request import Admitted


@dataclass(slots=True)
class Case:
    """What is kept of one job, from `open` until `close`."""

    profile: PromptProfile
    turn: NewTurn | None  # only a chat has one
    compare_with: str | None  # as in `Job`
    diagnosis: Diagnosis | None = None  # this and the next are set at its admission
    num_flushes: int = 0


class Diagnostics:
    def __init__(self, config: Config, codec: Codec) -> None:
        self._config = config
        self._codec = codec
        self._misses = MissFinder(config.ttl_scale)
        self._losses = LossFinder(codec.tokenizer.decode)
        self._num_flushes = 0

    def open(self, job: Job, prompt: Prompt, markers: tuple[Breakpoint, ...]) -> Case:
        """This hashes the prompt. Unlike the other methods, it is slow, and safe to call from any thread."""
        subject = Subject(
            id=job.id,
            tenant=job.tenant,
            chat=job.conversation or Conversation(messages=()),
            prompt=prompt,
            markers=markers,
            salt=job.cache_salt,
            betas=job.betas,
            key=job.conversation_key,
        )
        turn = None
        # A prompt that is scored may have to be computed again, whatever the cache has.
        if job.conversation and job.params.score_from is None and not self._config.disable_radix_cache:
            turn = new_turn(subject, self._codec.first_shown_thinking(job.conversation, job.tenant))
        return Case(profile_of(subject, self._config.min_cacheable_tokens), turn, job.compare_with)

    def probe(self, case: Case, admitted: Admitted, now: float) -> Admission:
        """What `admit` would return. It leaves no trace."""
        return self._admission(case, admitted, self._diagnose(case, admitted), now)

    def admit(self, case: Case, admitted: Admitted, now: float) -> Admission:
        case.diagnosis = self._diagnose(case, admitted)
        case.num_flushes = self._num_flushes
        admission = self._admission(case, admitted, case.diagnosis, now)
        self._misses.remember(case.profile, admitted.usage, now)
        return admission

    def close(self, case: Case, record: Record) -> None:
        """Remember what a chat's turn has left in the cache, with the reply of its first choice if that is known."""
        has_left_its_prompt = record.job.store and not record.unreached_tokens and record.finish != "error"
        if not (case.turn and case.diagnosis and record.admission and has_left_its_prompt):
            return
        tokens, deltas = (record.replies[0].tokens, record.replies[0].deltas) if record.replies else (b"", None)
        was_cut = record.finish in ("abort", "stop_string")
        turn = case.turn.ended(tokens, deltas, record.admission.replica, was_cut=was_cut)
        self._losses.remember(turn, case.diagnosis, was_flushed=case.num_flushes < self._num_flushes)

    def flush(self) -> None:
        self._num_flushes += 1
        self._misses.forget(None)
        self._losses.flush()

    def release(self, tenant: str) -> None:
        self._misses.forget(tenant)

    def _diagnose(self, case: Case, admitted: Admitted) -> Diagnosis:
        return self._losses.diagnose(case.turn, admitted.cached_tokens, admitted.replica) if case.turn else Diagnosis()

    def _admission(self, case: Case, admitted: Admitted, diagnosis: Diagnosis, now: float) -> Admission:
        return Admission(
            usage=admitted.usage,
            cached_tokens=admitted.cached_tokens,
            loaded_tokens=admitted.loaded_tokens,
            miss=self._misses.explain(case.profile, admitted.usage, now, only_appends=diagnosis.only_appends),
            loss=diagnosis.loss,
            comparison=None if case.compare_with is None else self._misses.compare(case.profile, case.compare_with),
            replica=admitted.replica,
        )
