"""The sampler against `transformers`' logits processors and naive arithmetic, in both forms of the draw."""

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as oracle

from runtime.execution import draw as draw_module
from runtime.execution import sampler as sampler_module
from runtime.execution.draw import draw_by_batch, draw_by_row, draw_settings, uniforms
from runtime.execution.sampler import Sampler
from runtime.scheduling.request import SamplingParams
from runtime.scheduling.step import Binding

VOCAB = 1300  # two and a half of the CPU's blocks
PROMPT = np.array([3, 5, 5, 8], np.int32)


@pytest.fixture(params=[draw_by_row, draw_by_batch], ids=["by_row", "by_batch"])
def form(request, monkeypatch):
    monkeypatch.setattr(draw_module, "draw_by_row", request.param)
    return request.param


@pytest.fixture
def start(form):
    """Binds one row for each of the settings, and returns a function that samples their next tokens."""

    def start(*all_params, vocab=VOCAB, output=()):
        rows = np.arange(len(all_params), dtype=np.int32)[::-1].copy()
        sampler = Sampler(len(rows), 64, vocab, torch.device("cpu"))
        tokens = np.array([*PROMPT, *output], np.int32)
        for row, params in zip(rows.tolist(), all_params, strict=True):
            sampler.bind(Binding(row, params, tokens, len(PROMPT)))
        positions = np.full(len(rows), len(tokens) - 1, np.int32)

        def sample(logits):
            positions[:] += 1
            tokens, read = sampler.sample(logits.expand(len(rows), -1).clone(), rows, positions, {})
            return tokens.tolist(), read()

        return sample

    return start


def random_logits(*shape, seed=0):
    return 3 * torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7, "temperature": 2.0},
        {"top_p": 0.8},
        {"top_p": 0.97, "temperature": 1.5},
        {"min_p": 0.1},
        {"temperature": 1.4, "top_k": 40, "top_p": 0.7, "min_p": 0.05},
    ],
    ids=str,
)
def test_each_token_gets_the_share_of_the_unit_interval_that_transformers_gives_it(form, settings):
    params, logits, count = SamplingParams(**settings), random_logits(1, VOCAB), 1000
    warpers = [oracle.TemperatureLogitsWarper(params.temperature), oracle.TopKLogitsWarper(params.top_k or VOCAB)]
    warpers += [oracle.TopPLogitsWarper(params.top_p), oracle.MinPLogitsWarper(params.min_p)]
    expected = oracle.LogitsProcessorList(warpers)(None, logits)[0].double().softmax(0).numpy()

    grid = (np.arange(count, dtype=np.float32) + 0.5) / count
    grid[[0, -1]] = 0, 1 - 2**-24
    tokens = form(logits.repeat(count, 1), np.array([draw_settings(params, VOCAB)] * count, np.float32), grid).numpy()
    assert (expected[tokens] > 0).all()
    assert np.abs(np.bincount(tokens, minlength=VOCAB).cumsum() / count - expected.cumsum()).max() < 1.01 / count


def test_uniforms_are_even_and_unrelated_between_neighbouring_seeds_and_positions():
    seeds, positions = np.mgrid[:200, :200]
    u = uniforms(seeds.ravel().astype(np.uint64), positions.ravel()).reshape(200, 200)
    assert 0 <= u.min() <= u.max() < 1
    for a, b in ((u[1:], u[:-1]), (u[:, 1:], u[:, :-1]), (u[1:, :-1], u[:-1, 1:])):
        counts = np.histogram2d(a.ravel(), b.ravel(), 10, [[0, 1], [0, 1]])[0]
        assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 150  # chi-squared, 99 degrees: p = 0.001


def test_a_row_gets_the_same_bits_alone_or_in_any_batch(start):
    vocab = 49_153
    logits = random_logits(6, vocab).bfloat16().float()  # with ties
    all_params = [
        SamplingParams(seed=1, top_logprobs=20),
        SamplingParams(seed=2, top_logprobs=0, top_p=0.9),
        SamplingParams(seed=3, top_logprobs=5, top_k=50, frequency_penalty=1.0, repetition_penalty=1.3),
        SamplingParams(seed=4, top_logprobs=20, min_p=0.01, logit_bias=((7, 9.0),)),
        SamplingParams(temperature=0, top_logprobs=3),
        SamplingParams(seed=2**63 - 1),
    ]
    together = start(*all_params, vocab=vocab)
    results = [together(logits) for _ in range(3)]
    for i, params in enumerate(all_params):
        alone = start(params, vocab=vocab)
        for tokens, logprobs in results:
            assert alone(logits[i]) == ([tokens[i]], {0: logprobs[i]} if i in logprobs else {})


def test_seed_and_position_both_change_the_draw(start):
    sample = start(*(SamplingParams(seed=seed) for seed in (0, 0, 1)))
    first, twin, other = zip(*(sample(torch.zeros(VOCAB))[0] for _ in range(8)), strict=True)
    assert first == twin
    assert len({*first, *other}) > 12


@pytest.mark.parametrize(
    "penalties", [(1.6, 0.0, 0.0), (1.0, 0.7, 0.0), (1.0, 0.0, 1.1), (0.8, 1.5, -1.0), (1.2, -0.1, 2.0)], ids=str
)
@pytest.mark.parametrize("shift", [0, -30])
def test_penalties_follow_their_definitions_and_survive_a_retraction(start, penalties, shift):
    repetition, frequency, presence = penalties
    params = SamplingParams(
        temperature=0, repetition_penalty=repetition, frequency_penalty=frequency, presence_penalty=presence
    )
    output = []
    sample = start(params, vocab=12)
    for step in range(40):
        if step == 20:
            sample = start(params, vocab=12, output=output)
        logits = random_logits(1, 12, seed=step) + shift
        scores = oracle.RepetitionPenaltyLogitsProcessor(repetition)(torch.tensor([[*PROMPT, *output]]), logits)[0]
        scores = [scores[t] - frequency * output.count(t) - presence * (t in output) for t in range(12)]
        output.append(int(np.argmax(scores)))
        assert sample(logits)[0] == output[-1:]


def test_bias_moves_the_choice_but_logprobs_stay_the_models_own(start):
    logits = random_logits(VOCAB)
    best, second = logits.topk(2).indices.tolist()
    forced = SamplingParams(logit_bias=((11, 100.0),), top_logprobs=2, temperature=0.5)
    tokens, logprobs = start(forced, SamplingParams(logit_bias=((best, -100.0),), temperature=0))(logits)
    assert tokens == [11, second]
    expected = logits.double().log_softmax(0)
    assert list(logprobs) == [0]
    assert logprobs[0].logprob == pytest.approx(expected[11].item(), abs=1e-5)
    assert logprobs[0].top == [(token, pytest.approx(expected[token].item(), abs=1e-5)) for token in (best, second)]


def test_stop_tokens_wait_for_the_minimum_whatever_their_bias(start):
    params = SamplingParams(min_new_tokens=3, stop_token_ids=frozenset({2}), logit_bias=((2, 100.0),))
    sample = start(params, SamplingParams(min_new_tokens=9))
    assert [sample(torch.zeros(VOCAB))[0][0] == 2 for _ in range(4)] == [False, False, False, True]
    sample = start(params, output=[9, 9])
    assert [sample(torch.zeros(VOCAB))[0][0] == 2 for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-30}, {"temperature": 2e-5}, {"top_p": 1e-30}, {"top_k": 1}, {"min_p": 1.0}], ids=str
)
def test_the_sharpest_settings_are_greedy(start, settings):
    logits = random_logits(VOCAB)
    sample = start(*(SamplingParams(seed=seed, **settings) for seed in range(8)))
    assert sample(logits)[0] == [logits.argmax()] * 8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf, 3e38, 0.0])
def test_extreme_settings_and_logits_fail_nothing_and_harm_no_other_row(start, poison):
    extremes = [
        {"temperature": 1e300, "top_p": 0.5},
        {"temperature": 2e-5, "top_k": 10**12},
        {"top_k": VOCAB - 1, "top_p": 1 - 1e-12, "min_p": 1e-300},
        {"repetition_penalty": 1e-300, "temperature": 2e-5},
        {"repetition_penalty": 1e300, "frequency_penalty": -1e300, "presence_penalty": 1e300},
        {"logit_bias": ((0, 1e300), (1, -1e300), (-1, 5.0), (VOCAB, 5.0))},
        {"min_new_tokens": 10**30, "stop_token_ids": frozenset(range(-5, VOCAB + 5))},
    ]
    healthy = SamplingParams(seed=7, top_logprobs=3)
    together = start(healthy, *(SamplingParams(top_logprobs=10**6, **settings) for settings in extremes))
    alone = start(healthy)
    for stride in (1, 3):
        logits = random_logits(1 + len(extremes), VOCAB)
        logits[1:, ::stride] = poison
        tokens, logprobs = together(logits)
        assert alone(logits[0]) == (tokens[:1], {0: logprobs[0]})
        assert all(0 <= token < VOCAB for token in tokens)
        assert all(np.isfinite([each.logprob, *dict(each.top).values()]).all() for each in logprobs.values())


def test_short_rows_are_not_padded_to_a_long_one_for_their_penalties(monkeypatch):
    lengths = np.array([5, 60, 7, 4, 20, 6], np.int32)
    rows = np.arange(len(lengths), dtype=np.int32)
    sampler = Sampler(len(rows), 64, VOCAB, torch.device("cpu"))
    params = SamplingParams(temperature=0, repetition_penalty=1.5, frequency_penalty=0.3)
    for row, length in enumerate(lengths):
        sampler.bind(Binding(row, params, np.arange(length, dtype=np.int32) % (row + 2), 2))
    logits = torch.randn(len(rows), VOCAB, generator=torch.Generator().manual_seed(0))
    at_once, in_groups = logits.clone(), logits.clone()
    sampler.sample(at_once, rows, lengths, {})

    shapes = set()
    count = sampler._count
    monkeypatch.setattr(sampler, "_count", lambda ids, counted: shapes.add(ids.shape) or count(ids, counted))
    monkeypatch.setattr(sampler_module, "_PENALTY_TOKENS", 50)
    sampler.sample(in_groups, rows, lengths, {})

    assert shapes == {(1, 60), (2, 20), (3, 6)}
    assert torch.equal(in_groups, at_once)
    assert (at_once != logits).any(1).all()
