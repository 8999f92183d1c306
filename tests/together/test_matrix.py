"""Every feature with every other. The suite runs the matrix's sample, and `make together` all of it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import combinations, product

import pytest

from runtime.analysis.inspection import inspect_model
from runtime.embedded.flags import to_config
from tests.support.chats import prose
from tests.support.pictures import png
from tests.together.matrix import IMPOSSIBLE, RUNS_ALL, SAMPLE, VALUES, generate
from tests.together.protocols import RAW_PROTOCOLS, Question, ask
from tests.together.serving import POOL_TOKENS, check_idle, flood, serve, stats

CASES = generate() if RUNS_ALL else SAMPLE
PREFIX_TOKENS = 64  # each question's prefix has more
HEADER_TOKENS = 16  # the template writes fewer before a question, and those are the same in every chat
MOST_REPEATS = 40
TIER_TOKENS = 2 * POOL_TOKENS
FLAGS = {
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "kv8": {"kv_cache_dtype": "int8"},
    "nodrafts": {"speculative_algorithm": "none"},
    "host": {"host_cache_tokens": TIER_TOKENS},
    "tp2": {"tp_size": 2},
    "pp2": {"pp_size": 2},
    "dp2": {"dp_size": 2},
}


def test_every_pair_is_in_a_case_or_has_a_reason():
    cases = generate()
    for one, other in combinations(range(len(VALUES)), 2):
        possible = {pair for pair in product(VALUES[one], VALUES[other]) if frozenset(pair) not in IMPOSSIBLE}
        assert {(case[one], case[other]) for case in cases} == possible


def test_the_sample_has_every_value_and_no_two_features_share_a_name():
    assert sorted({value for case in SAMPLE for value in case}) == sorted(sum(VALUES, ()))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_hit_equals_a_miss_a_lease_survives_and_nothing_leaks(case, models, tmp_path):
    flags = flags_of(case, models.of(case, tmp_path), tmp_path / "cache")
    trial = Trial(case)
    with serve(**flags) as http:
        trial.check_settings(http)
        trial.check_hit(http)
        trial.check_drafts(http)  # early: once this small pool is full, a recurrent draft may find no room
        trial.check_logprobs(http)
        trial.check_lease_under_pressure(http)
        trial.check_busy_steps(http)
        check_idle(http)

        if case.tier != "disk":
            return
        trial.take_lease(http)  # `check_idle` has released it
    with serve(**flags) as http:
        trial.check_lease_is_kept(http)
        check_idle(http)


def flags_of(case, model, cache_dir):
    flags = {"model": model, "device": "cpu"}
    for value in case:
        flags |= FLAGS.get(value, {})
    config = to_config(flags)
    inspection = inspect_model(config, memory_gb=8)
    assert inspection.quantized == (case.weights != "w16")
    if case.tier == "disk":
        token_bytes = inspection.kv_bytes_per_token * config.num_ranks  # at most, as each rank stores its whole slot
        flags |= {"cache_dir": cache_dir, "cache_dir_gb": TIER_TOKENS * token_bytes / 1e9}
    return flags


class Trial:
    """Asks one question again and again. Every answer must have the bits of the first, which hit nothing."""

    def __init__(self, case):
        self.case = case
        image = png() if case.kind == "vision" else None
        self.question = Question(prose(1, 60), "\nWhat is the capital of France?", image, is_marked=True)
        # A raw prompt has no markers. So a chat takes the lease and reads its bill, and the raw prompt hits its KV.
        self.billed_protocol = "chat" if case.protocol in RAW_PROTOCOLS else case.protocol
        self.miss = None
        self.leased = 0

    def ask(self, http, **changes):
        return ask(http, self.case.protocol, self.question._replace(**changes))

    def take_lease(self, http):
        """With another tail, so that the question's next hit ends in the middle of its prompt."""
        self.leased = ask(http, self.billed_protocol, self.question._replace(tail="\nHello world!")).written
        assert self.leased >= PREFIX_TOKENS

    def check_settings(self, http):
        info = http.get("/server_info").json()
        assert info["kv_cache_dtype"] == {"kv16": "float16", "kv8": "int8"}[self.case.kv]
        assert [info[f"{split}_size"] == 2 for split in ("tp", "pp")] == [self.case.ranks == r for r in ("tp2", "pp2")]
        now = stats(http)
        assert now["capacity"] == POOL_TOKENS * {"dp1": 1, "dp2": 2}[self.case.replicas]
        assert all(tier["capacity"] > now["capacity"] for tier in now["tiers"]), "the tier must keep the leases"

    def check_hit(self, http):
        self.miss = self.ask(http, salt="cold", is_marked=False)
        assert self.miss.hit == 0
        self.take_lease(http)
        answer = self.ask(http)
        assert answer.hit >= self.leased
        assert answer.bits == self.miss.bits
        if self.case.kind in ("recurrent", "window"):
            assert stats(http)["checkpoints"]["count"]
        if self.question.image:
            other = self.ask(http, image=png(seed=1), is_marked=False)
            assert other.hit < HEADER_TOKENS, "the image must lie inside the prefix"
            assert other.bits != self.miss.bits, "the image must be seen"

    def check_drafts(self, http):
        """An answer is drafted from the same one before it. Whether that pays is measured, so it may take a while."""
        before = stats(http)["accepted_draft_tokens"]
        for _ in range(MOST_REPEATS):
            assert self.ask(http).bits == self.miss.bits
            if self.case.drafts == "nodrafts":
                assert stats(http)["drafted_tokens"] == 0
                return
            if stats(http)["accepted_draft_tokens"] > before:
                return
        pytest.fail("no draft was accepted")

    def check_logprobs(self, http):
        """Messages shows none, and the same text could hide a wrong bit. So a chat hits the same KV."""
        if self.case.protocol == "messages":
            miss = ask(http, "chat", self.question._replace(salt="cold chat", is_marked=False))
            hit = ask(http, "chat", self.question)
            assert miss.hit == 0 and hit.hit >= self.leased
            assert hit.bits == miss.bits

    def check_lease_under_pressure(self, http):
        ask_unleased = partial(self.ask, http, prefix=prose(2, 60), image=None, is_marked=False)
        ask_unleased()
        assert ask_unleased().hit >= PREFIX_TOKENS
        flood(http)
        self.check_lease_is_kept(http)
        assert ask_unleased().hit < HEADER_TOKENS, "the flood must push out what has no lease"

    def check_lease_is_kept(self, http):
        """It is billed as a read, and hit. If there is a tier, its KV has left the pool and comes back from there."""
        protocols = list(dict.fromkeys([self.case.protocol, self.billed_protocol]))
        if self.case.replicas == "dp2":
            protocols.reverse()  # the router needs a marker to find the replica that has a lease
        answers = {protocol: ask(http, protocol, self.question) for protocol in protocols}
        bill = answers[self.billed_protocol]
        assert (bill.read, bill.written) == (self.leased, 0)
        assert all(answer.hit >= self.leased for answer in answers.values())
        assert answers[self.case.protocol].bits == self.miss.bits
        assert set(answers[protocols[0]].loaded) == {self.case.tier} - {"notier"}

    def check_busy_steps(self, http):
        """Hits and misses side by side, and more of them than may run at once."""
        salts = ["warm", "new", "warm", "new", "newer", "warm"]
        with ThreadPoolExecutor(len(salts)) as pool:
            answers = pool.map(lambda salt: self.ask(http, salt=salt, is_marked=False), salts)
        assert [answer.bits for answer in answers] == [self.miss.bits] * len(salts)
