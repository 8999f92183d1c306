"""Gives each job its `Admission`: the bill, why that read no more, and what was computed again.

The server runs this on real requests, and `explain` on bodies from a file.
"""

from typing import NamedTuple

from runtime.config import Config
from runtime.diagnosis.finder import Diagnosis, LossFinder
from runtime.diagnosis.turns import NewTurn, new_turn
from runtime.front.generation import Reply
from runtime.front.job import Admission, Job
from runtime.front.misses import MissFinder
from runtime.front.prompt_profile import PromptProfile, profile_of
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Prompt
from runtime.scheduling.request import Admitted


class _Outcome(NamedTuple):
    diagnosis: Diagnosis
    replica: int


class Case:
    """What is known of one job."""

    __slots__ = ("job", "outcome", "profile", "turn")

    def __init__(self, job: Job, profile: PromptProfile, turn: NewTurn | None) -> None:
        self.job = job
        self.profile = profile
        self.turn = turn  # only a chat has one
        self.outcome: _Outcome | None = None  # from its admission on


class Diagnostics:
    def __init__(self, config: Config, codec: Codec) -> None:
        self._config = config
        self._misses = MissFinder(config.ttl_scale)
        self._losses = LossFinder(codec.tokenizer.decode)
        self._codec = codec

    def open(self, job: Job, prompt: Prompt) -> Case:
        """This hashes the prompt. Unlike the other methods, it is slow, and safe to call from any thread."""
        min_tokens = self._config.min_cacheable_tokens
        turn = None
        # A prompt that is scored may have to be computed again, whatever the cache has.
        if job.conversation and job.params.score_from is None and not self._config.disable_radix_cache:
            turn = new_turn(
                job.conversation,
                prompt,
                tenant=job.tenant,
                key=job.conversation_key,
                salt=job.cache_salt,
                betas=job.betas,
                min_cacheable_tokens=min_tokens,
                shows_thinking_from=self._codec.first_shown_thinking(job.conversation, job.tenant),
            )
        return Case(job, profile_of(job, prompt, min_tokens), turn)

    def explain(self, case: Case, admitted: Admitted, now: float) -> Admission:
        """It leaves no trace in the histories, so it also serves a probe."""
        diagnosis = Diagnosis()
        if case.turn:
            diagnosis = self._losses.diagnose(case.turn, admitted.cached_tokens, admitted.replica)
        case.outcome = _Outcome(diagnosis, admitted.replica)
        earlier_id = case.job.compare_with
        return Admission(
            usage=admitted.usage,
            cached_tokens=admitted.cached_tokens,
            loaded_tokens=admitted.loaded_tokens,
            miss=self._misses.explain(case.profile, admitted.usage, now, only_appends=diagnosis.only_appends),
            loss=diagnosis.loss,
            comparison=None if earlier_id is None else self._misses.compare(case.profile, earlier_id),
        )

    def admit(self, case: Case, admitted: Admitted, now: float) -> Admission:
        admission = self.explain(case, admitted, now)
        self._misses.remember(case.profile, admitted.usage, now)
        return admission

    def close(self, case: Case, reply: Reply | None, *, was_cut: bool = False) -> None:
        """Call this for a job whose whole prompt was computed. `reply` is its first choice's, if that is known."""
        if case.turn and case.outcome and case.job.store:
            tokens, deltas = (reply.tokens, reply.deltas) if reply else (b"", None)
            turn = case.turn.ended(tokens, deltas, case.outcome.replica, was_cut=was_cut)
            self._losses.remember(turn, case.outcome.diagnosis)

    def flush(self) -> None:
        self._misses.forget(None)
        self._losses.flush()

    def release(self, tenant: str) -> None:
        self._misses.forget(tenant)
