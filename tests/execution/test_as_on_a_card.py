"""Each kind of model goes through the Triton back end as it would on a card, but on torch's meta device.

Tensors have no values there, and kernels are only noted. That shows what a run on the CPU hides: a tensor that was left
on the host, a value that is read back within a step, and a pass that a CUDA graph would replay wrongly.
"""

import json
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from radix.image_keys import image_keys
from radix.tokens import pack, unpack
from radix_kernels import load_backend
from runtime.config import Config
from runtime.execution.graphs import Graphs
from runtime.execution.machine import Memory
from runtime.execution.runner import ModelRunner
from runtime.execution.sizing import choose_limits
from runtime.execution.warm_up import largest_step
from runtime.model.config import ModelConfig
from runtime.model.loader import TensorLoader
from runtime.model.transformer import Transformer
from runtime.model.weights.dummy import DummyWeights
from runtime.scheduling.request import Logprob, PromptImage
from runtime.scheduling.step import PENDING, RunnerInfo, StepResult
from tests.support.cards import chip_of
from tests.support.drafters import Oracle
from tests.support.driver import Driver, PromptWithImages, random_prompt
from tests.support.families import CASES

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

META = torch.device("meta")
TOKEN = 7  # the only one that is ever sampled
IMAGE_TOKENS = 8

AWQ = {"quant_method": "awq", "group_size": 16, "modules_to_not_convert": ["in_proj_a", "in_proj_b", "up_proj"]}
MODELS = {  # a case, the quantization of its weights, and the type of its KV
    "experts": ("glm4_moe", {"quant_method": "fp8"}, "bfloat16"),
    "recurrent-images": ("qwen3_5_moe-stacked", AWQ, "int8"),
    "window-sinks": ("gpt_oss", {"quant_method": "mxfp4"}, "int8"),
    "window-images": ("gemma4-moe", None, "bfloat16"),
    "shared-kv-images": ("gemma4-small", AWQ, "int8"),
}


class Card(TorchDispatchMode):
    """Sees each operation of torch and each launch of a kernel."""

    def __init__(self):
        super().__init__()
        self._trace = None
        self._made = {}  # for each storage that the traced pass has made, its number
        self._alive = []  # so that no later tensor gets the address of a traced one

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        inputs = tree_leaves((args, kwargs))
        if operation is not torch.ops.aten.copy_.default:
            assert len({each.device for each in tensors(inputs) if each.ndim}) <= 1, f"{operation} mixes devices"
        self._note(operation, inputs, tensors(tree_leaves(result)))
        return result

    def launch(self, kernel, grid, *args, **kwargs):
        inputs = tree_leaves((grid, args, kwargs))
        assert all(each.is_meta for each in tensors(inputs)), f"{kernel.__name__} got a tensor on the host"
        self._note(kernel.__name__, inputs, [])

    @contextmanager
    def tracing(self):
        """Yields a list of all that a CUDA graph would fix: each call, with its numbers and its addresses."""
        self._trace, self._made = [], {}
        yield self._trace
        self._trace = None

    def _note(self, name, inputs, outputs):
        if self._trace is None:
            return
        assert all(each.is_meta for each in tensors(inputs) if each.ndim), f"{name} uses the host within a graph"
        self._alive += inputs, outputs
        self._trace.append((name, [self._describe(each) for each in inputs]))
        for storage in set(map(storage_of, outputs)) - set(map(storage_of, tensors(inputs))):
            self._made[storage] = len(self._trace)

    def _describe(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        place = self._made.get(storage_of(value), storage_of(value))
        return place, value.storage_offset(), value.shape, value.stride(), value.dtype


def tensors(values):
    return [value for value in values if isinstance(value, torch.Tensor)]


def storage_of(tensor):
    return id(tensor.untyped_storage())


class MakingUpResults:
    """A runner that launches each step for real, but never asks for its result."""

    def __init__(self, runner):
        self._runner = runner
        self.info = runner.info
        self.pool = runner.pool

    def launch(self, step):
        self._runner.launch(step)
        logprob = Logprob(TOKEN, 0.0, [], 1)
        scores = [[logprob] * len(scoring.targets) for scoring in step.scorings]
        return lambda: StepResult([TOKEN] * len(step.sampled), dict.fromkeys(range(len(step.sampled)), logprob), scores)


@pytest.fixture
def load_model(tmp_path, monkeypatch):
    """With dummy weights, which unlike stored ones are made on the device."""
    monkeypatch.setattr(TensorLoader, "number", lambda *_: 0.5)  # at the start, a value may be read back

    def load(name, backend):
        case, quantization, _ = MODELS[name]
        (tmp_path / "config.json").write_text(json.dumps(CASES[case].config | {"quantization_config": quantization}))
        config = ModelConfig.load(tmp_path)
        weights = DummyWeights(config.decoder, "bfloat16", META, config.quantization)
        return Transformer(config, weights, "bfloat16", backend)

    return load


def make_runner(model, kv_dtype):
    limits = choose_limits(
        Config(context_length=256, max_total_tokens=20_000, chunked_prefill_size=32, max_running_requests=4),
        on_gpu=True,
        memory=Memory(2**30, 2**30),
        weight_bytes=0,
        token_bytes=1,
        model_context=256,
        checkpoint_slots=model.config.checkpoint_slots(kv_dtype),
        window=model.config.window,
        image_block_tokens=IMAGE_TOKENS if model.config.decoder.sees_ahead else 0,
    )
    info = RunnerInfo(
        limits=limits, device="meta", backend="triton", dtype="bfloat16", kv_dtype=kv_dtype, kv_bytes_per_token=1
    )
    return ModelRunner(model, info)


def prompt_with_image(model):
    digest = bytes(range(32))
    grid = (2, IMAGE_TOKENS // 2 - 1) if model.config.decoder.pair_axes else None
    inputs = pack([4, *[5] * (IMAGE_TOKENS - 2), 6])
    image = PromptImage(start=3, inputs=inputs, feature_id=5, grid=grid, digest=digest, data=b"a file")
    tokens = [8, 9, 10, *unpack(image_keys(digest, IMAGE_TOKENS)).tolist(), 11]
    return PromptWithImages(tokens, [image], {digest: bytes(4 * image.num_features * model.config.hidden_size)})


def capture(runner):
    """`Graphs.capture`, but for CUDA's part in it. Steps then run their pass again, where a card would replay it."""
    tables = [table.slots if table else None for table in (runner.state_table, runner.window_table)]
    cuda_calls = "graph_pool_handle", "Stream", "stream", "synchronize", "CUDAGraph"
    runner.use_graphs()
    with mock.patch.multiple(torch.cuda, **dict.fromkeys(cuda_calls, mock.DEFAULT)), torch.inference_mode():
        runner.graphs.capture(runner.table, *tables)
    assert set(runner.graphs.captured) == set(runner.graphs.sizes)
    runner.graphs.captured.clear()


def serve(runner):
    """Chunks, hits, a shared prefix, an image, scores, penalties and drafts. Returns the steps."""
    prefix = random_prompt(70)
    params = {"temperature": 0.8, "repetition_penalty": 1.2, "max_new_tokens": 9}
    jobs = [([*prefix, last], params) for last in (3, 4)]
    jobs.append((prompt_with_image(runner.model), {"score_from": 1}))
    drafter = Oracle([[*prompt, *[TOKEN] * 9] for prompt, _ in jobs], vocab=512, accuracy=0.7, lengths=(0, 0, 2))
    driver = Driver(MakingUpResults(runner), drafter=drafter)
    assert {outcome.reason for outcome in driver.batch(jobs)} == {"length"}
    return driver.steps


@pytest.mark.parametrize("name", MODELS)
def test_steps_stay_on_the_device_and_each_makes_the_calls_that_its_graph_has(name, load_model, monkeypatch):
    card = Card()
    backend = load_backend("triton", META, torch.bfloat16)
    backend.launcher.chip = chip_of(90)
    backend.launcher.launch = card.launch
    traces = []
    run_pass = Graphs._pass

    def traced_pass(graphs, size, plan):
        with card.tracing() as trace:
            run_pass(graphs, size, plan)
        traces.append((size, trace))

    monkeypatch.setattr(Graphs, "_pass", traced_pass)
    with card:
        runner = make_runner(load_model(name, backend), kv_dtype=MODELS[name][2])
        runner.launch(largest_step(runner.info.limits))
        capture(runner)
        graphs = dict(traces)
        traces.clear()
        steps = serve(runner)

    assert len({size for size, _ in traces}) >= 3
    for size, trace in traces:
        assert trace == graphs[size]
    assert any(step.features for step in steps) and any(step.sample_distances.any() for step in steps)
    assert any(PENDING in step.tokens for step in steps) and any(step.shared_prefixes for step in steps)


def test_the_torch_back_end_joins_dummy_weights_of_which_only_some_are_quantized(load_model):
    with Card():
        model = load_model("recurrent-images", load_backend("torch", META, torch.bfloat16))
    assert model.blocks[0].mixer.inputs.weight.is_meta
