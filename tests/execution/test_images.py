"""Prompts with images on a real runner, against themselves and `transformers`, which also gives the features."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from radix.image_keys import HASH_TOKENS, image_keys
from radix.tokens import pack, unpack
from runtime.config import Config
from runtime.execution.loading import Loading, load_runner
from runtime.model.config import ModelConfig
from runtime.parallel.messages import RunStep
from runtime.scheduling.request import PromptImage
from runtime.wire.framing import Unframer, frame
from tests.support.drafted_runs import PENALIZED, SEEDED, count_drafted, oracle
from tests.support.driver import Driver, PromptWithImages, random_prompt
from tests.support.models import VOCAB_SIZE as TEXT_VOCAB_SIZE
from tests.support.pictures import noise
from tests.support.thread_ranks import ThreadRanks
from tests.support.vision import VISION_CASES, VOCAB_SIZE, VisionOracle, write_vision_case

pytestmark = pytest.mark.slow

FLAGS = {"device": "cpu", "threads": 1, "context_length": 320, "max_total_tokens": 8000, "max_running_requests": 4}
EXACT = {"kv_cache_dtype": "float32"}
WIDE, TALL = noise(56, 24, seed=1), noise(16, 40, seed=2)
TWO_IMAGES = [random_prompt(7, 1), WIDE, random_prompt(5, 2), TALL, random_prompt(9, 3)]
GREEDY = {"max_new_tokens": 6, "logit_bias": tuple((token, -100.0) for token in range(TEXT_VOCAB_SIZE, VOCAB_SIZE))}

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 100.0}
VARIANTS = {  # of a case, with other keys in its text config
    "qwen3_5-yarn": (
        "qwen3_5",
        {"rope_parameters": _YARN | {"partial_rotary_factor": 0.5, "mrope_section": [9, 4, 3]}},
    ),
    "gemma4-readers": ("gemma4-small", {"use_bidirectional_attention": "vision", "pad_token_id": 5}),
    "gemma4-wide-window": ("gemma4", {"sliding_window": 512}),
}
# Ordinary positions and masks, three axes with a recurrent state, and seeing ahead in all layers or only in windows.
KINDS = "idefics3", "qwen3_5", "gemma3", "gemma4-readers"


class World:
    def __init__(self, folder):
        self.folder = folder
        self.oracle = VisionOracle(folder)
        self.runner = self.load(**EXACT)

    def load(self, **flags):
        return load_runner(Config(**FLAGS | flags), self.folder)

    def prompt(self, parts):
        """From lists of tokens, and pictures. It also has the `ids` and the `pictures` that the oracle takes."""
        prompt = PromptWithImages([], (), {})
        prompt.ids, prompt.pictures = [], []
        for part in parts:
            if isinstance(part, list):
                prompt += part
                prompt.ids += part
            else:
                self._add_picture(prompt, part)
        return prompt

    def _add_picture(self, prompt, picture):
        oracle = self.oracle
        inputs = oracle.tokenizer.encode(oracle.expansion(picture).strip("\n"), add_special_tokens=False).ids
        digest = picture.tobytes()[:32]
        where = {"start": len(prompt), "feature_id": oracle.feature_id, "grid": oracle.grid(picture)}
        prompt.images += (PromptImage(inputs=pack(inputs), digest=digest, data=b"a file", **where),)
        prompt.features[digest] = oracle.features(picture).numpy().tobytes()
        prompt += unpack(image_keys(digest, len(inputs))).tolist()
        prompt.ids += inputs
        prompt.pictures.append(picture)

    def error(self, prompt, outcome):
        """The largest of any logprob in an outcome of `GREEDY`, which bans the control strings of images."""
        ids = prompt.ids + outcome.tokens
        logprobs = outcome.scores + outcome.logprobs
        assert [each.token for each in logprobs] == ids[-len(logprobs) :]
        expected = self.oracle.logprobs(prompt.ids + outcome.tokens[:-1], prompt.pictures)[-len(logprobs) :]
        assert outcome.tokens == expected[-len(outcome.tokens) :, :TEXT_VOCAB_SIZE].argmax(1).tolist()
        return max(
            abs(value - row[token].item())
            for each, row in zip(logprobs, expected, strict=True)
            for token, value in [(each.token, each.logprob), *each.top]
        )


def write_world(folder, name):
    case, text_keys = VARIANTS.get(name, (name, {}))
    path = write_vision_case(folder, case) / "config.json"
    config = json.loads(path.read_text())
    config["text_config"] |= text_keys
    path.write_text(json.dumps(config))
    return World(folder)


@pytest.fixture(scope="module")
def world_of(tmp_path_factory):
    return cache(lambda name: write_world(tmp_path_factory.mktemp("vision"), name))


@pytest.fixture(params=KINDS)
def world(request, world_of):
    return world_of(request.param)


def smallest_step(runner):
    return runner.info.limits.image_block_tokens + FLAGS["max_running_requests"]


@pytest.mark.parametrize(
    ("name", "backend"),
    [(name, "numba") for name in [*VISION_CASES, *VARIANTS]] + [(name, "torch") for name in KINDS],
)
def test_logprobs_match_transformers_through_prefill_and_decode(world_of, name, backend):
    world = world_of(name)
    runner = world.runner if backend == "numba" else world.load(attention_backend=backend, **EXACT)
    prompt = world.prompt(TWO_IMAGES)
    assert world.error(prompt, Driver(runner).generate(prompt, score_from=1, **GREEDY)) < 1e-3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
def test_a_card_matches_transformers_with_graphs_and_steps_in_flight(world):
    runner = world.load(device="cuda", attention_backend="triton", dtype="float32", **EXACT)
    prompt = world.prompt(TWO_IMAGES)
    driver = Driver(runner, step_tokens=smallest_step(runner))
    assert world.error(prompt, driver.generate(prompt, score_from=1, **GREEDY)) < 1e-3


def test_cached_text_then_an_image_and_then_a_second_turn_match_transformers(world):
    driver = Driver(world.runner)
    text = random_prompt(30)
    driver.generate(text, max_new_tokens=0)
    first = world.prompt([text, WIDE, [5, 6]])
    reply = driver.generate(first, **GREEDY)
    assert reply.cached == len(text) and world.error(first, reply) < 1e-3

    for more in [[7, 8, 9]], [[7], TALL, [9]]:
        second = world.prompt([text, WIDE, [5, 6], reply.tokens, *more])
        outcome = driver.generate(second, **GREEDY)
        assert outcome.cached > len(first) and world.error(second, outcome) < 1e-3


def test_the_chunks_and_the_batch_change_no_bit(world):
    params = SEEDED | PENALIZED | {"score_from": 1}
    jobs = [world.prompt(TWO_IMAGES), random_prompt(20), world.prompt([TALL, WIDE]), world.prompt([[9], WIDE, [4]])]
    jobs = [(prompt, params) for prompt in jobs]
    alone = [Driver(world.runner).batch([job])[0] for job in jobs]
    least = smallest_step(world.runner)
    for step_tokens, steps_in_flight in (least, 1), (least + 9, 2), (512, 2):
        assert Driver(world.runner, step_tokens=step_tokens, steps_in_flight=steps_in_flight).batch(jobs) == alone


@pytest.mark.parametrize("name", ["idefics3", "qwen3_5"])
def test_a_step_may_be_a_single_feature(world_of, name):
    world = world_of(name)
    prompt = world.prompt([[9], TALL, [4]])
    whole = Driver(world.runner).generate(prompt, score_from=1)
    assert Driver(world.runner, step_tokens=1).generate(prompt, score_from=1) == whole


def test_a_hit_before_inside_or_after_an_image_gives_the_bits_of_a_miss(world):
    prompt = world.prompt(TWO_IMAGES)
    cold = Driver(world.runner).generate(prompt, score_from=1, **SEEDED)
    first, second = prompt.images
    inside = first.start + HASH_TOKENS, first.end - 2, first.end - 1, second.start + HASH_TOKENS + 1
    for hit in first.start, *inside, first.end, second.end, len(prompt) - 2:
        driver = Driver(world.runner)
        prompt.checkpoints = (hit,)
        driver.generate(prompt, max_new_tokens=0)
        warm = driver.generate(prompt, score_from=hit + 1, **SEEDED)  # no hit goes past what must be scored
        assert (warm.cached, warm.scores, warm.logprobs) == (hit, cold.scores[hit:], cold.logprobs)


def test_a_penalty_counts_the_inputs_that_an_images_keys_hide(world):
    prompt = world.prompt([[9], TALL, [4]])
    unpenalized = Driver(world.runner).generate(prompt, max_new_tokens=1, top_logprobs=VOCAB_SIZE)
    hidden = prompt.ids[1]
    # Only these two can be drawn, and the hidden one leads until it is penalized.
    logprobs = dict(unpenalized.logprobs[0].top)
    bias = (hidden, 50 - logprobs[hidden] + 0.001), (7, 50 - logprobs[7])
    drawn = [
        Driver(world.runner).generate(prompt, max_new_tokens=1, logit_bias=bias, repetition_penalty=penalty).tokens
        for penalty in (1.0, 5.0)
    ]
    assert drawn == [[hidden], [7]]


def test_drafts_and_padded_steps_after_an_image_change_no_bit(world):
    jobs = [(world.prompt(TWO_IMAGES), SEEDED | PENALIZED | {"max_new_tokens": 12}), (random_prompt(9), SEEDED)]
    plain = Driver(world.runner).batch(jobs)
    drafting = Driver(world.runner, drafter=oracle(jobs, plain, lengths=(2, 5)))
    assert drafting.batch(jobs) == plain and all(count_drafted(drafting))

    padding = world.load(attention_backend="torch", **EXACT)
    padding.use_graphs()
    prompt = world.prompt(TWO_IMAGES)
    assert world.error(prompt, Driver(padding, steps_in_flight=2).generate(prompt, **GREEDY)) < 1e-3


def test_a_retracted_request_ends_as_if_it_had_run_alone(world):
    prompts = [world.prompt([[seed], picture, [4]]) for seed, picture in enumerate([WIDE, TALL] * 2, 5)]
    context = max(map(len, prompts)) + 200
    jobs = [(prompt, SEEDED | PENALIZED | {"max_new_tokens": 199}) for prompt in prompts]
    limits = replace(world.runner.info.limits, context_length=context)
    capacity = limits.longest_sequence_slots
    crowded = Driver(world.runner, capacity=capacity, context_length=context, steps_in_flight=2)
    together = crowded.batch(jobs)
    retracted = next(index for index, outcome in enumerate(together) if outcome.retractions)
    assert [together[retracted]] == Driver(world.runner).batch([jobs[retracted]])


def test_a_quantized_model_with_int8_kv_sees_and_hits_exactly(world):
    runner = world.load(quantization="int8", kv_cache_dtype="int8")
    prompt = world.prompt(TWO_IMAGES)
    exact, rounded = (Driver(each).generate(prompt, score_from=1).scores for each in (world.runner, runner))
    errors = [abs(ours.logprob - theirs.logprob) for ours, theirs in zip(rounded, exact, strict=True)]
    assert sum(errors) / len(errors) < 0.1

    driver = Driver(runner, step_tokens=smallest_step(runner))
    cold = driver.generate(prompt, **SEEDED)
    warm = driver.generate(prompt, **SEEDED)
    assert warm == cold and warm.cached > prompt.images[-1].end


def test_a_vocabulary_need_not_have_the_feature_token(world_of):
    world = world_of("gemma3")
    prompt = world.prompt([[9], TALL, [4]])
    expected = Driver(world.runner).generate(prompt)
    (image,) = prompt.images
    inputs = [VOCAB_SIZE if token == image.feature_id else token for token in unpack(image.inputs).tolist()]
    prompt.images = (replace(image, inputs=pack(inputs), feature_id=VOCAB_SIZE),)
    assert Driver(world.runner).generate(prompt, score_from=1, presence_penalty=1e-9).logprobs == expected.logprobs


class ThreadReplica:
    """Two stages of two ranks each, which get every step through the framing of their sockets."""

    def __init__(self, folder, threads):
        config = Config(tp_size=2, pp_size=2, attention_backend="torch", **FLAGS | EXACT)

        def load(ranks):
            loading = Loading(config, folder, ModelConfig.load(folder), ranks.place)
            return loading.start_runner(loading.load_model(ranks))

        self._threads = threads
        self._runners = list(threads.map(load, ThreadRanks.make_all(2, 2)))
        self.info = self._runners[0].info
        self.pool = torch.empty(0)  # for the driver to spoil

    def launch(self, step):
        (message,) = Unframer(RunStep).feed(frame(RunStep(0, step)))
        *_, result = self._threads.map(lambda runner: runner.launch(message.step)(), self._runners)
        return lambda: result


def test_tensor_and_pipeline_ranks_match_transformers(world):
    prompt = world.prompt(TWO_IMAGES)
    with ThreadPoolExecutor(4) as threads:
        replica = ThreadReplica(world.folder, threads)
        outcome = Driver(replica, step_tokens=smallest_step(replica) + 20).generate(prompt, score_from=1, **GREEDY)
    assert world.error(prompt, outcome) < 1e-3


def test_only_a_model_whose_features_see_each_other_needs_whole_images_in_a_step(world_of):
    lengths = {name: world_of(name).runner.info.limits.image_block_tokens for name in (*KINDS, "gemma4-causal")}
    assert lengths == {"idefics3": 0, "qwen3_5": 0, "gemma3": 38, "gemma4-readers": 72, "gemma4-causal": 0}
    assert not world_of("gemma3").load(language_model_only=True).info.limits.image_block_tokens
