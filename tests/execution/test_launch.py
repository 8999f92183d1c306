"""`launch` must not wait for a card. On torch's meta device tensors have no values, so any read of one raises."""

import numpy as np
import pytest
import torch

from radix_kernels.reference import TorchBackend
from runtime.execution.runner import ModelRunner
from runtime.model.config import ModelConfig
from runtime.model.transformer import Transformer
from runtime.model.weights.safetensors import StoredWeights
from runtime.scheduling.request import SamplingParams
from runtime.scheduling.step import PENDING, Binding, Limits, RunnerInfo, Scoring, Step, TableWrite


def ints(*values):
    return np.array(values, np.int32)


def test_a_step_with_every_feature_reads_nothing_back_until_its_result_is_asked_for(tiny_model):
    config = ModelConfig.load(tiny_model)
    backend = TorchBackend(torch.device("meta"), torch.float32)
    model = Transformer(config, StoredWeights(tiny_model, config.decoder), "float32", backend)
    limits = Limits(capacity=64, context_length=32, max_rows=2, step_tokens=16)
    info = RunnerInfo(
        limits=limits, device="meta", backend="torch", dtype="float32", kv_dtype="float32", kv_bytes_per_token=0
    )
    filtered = SamplingParams(top_k=5, top_p=0.9, min_p=0.1, frequency_penalty=1, logit_bias=((3, 1),), top_logprobs=2)
    constrained = SamplingParams(min_new_tokens=2, stop_token_ids=frozenset({2}), temperature=0)
    step = Step(
        rows=ints(0, 1),
        starts=ints(2, 0),
        lengths=ints(1, 3),
        num_decodes=1,
        sampled=ints(0, 1),
        tokens=ints(PENDING, 7, 8, 9),
        slots=ints(2, 3, 4, 5),
        bindings=[Binding(0, filtered, ints(5, 6), 2), Binding(1, constrained, ints(7, 8, 9), 3)],
        table_writes=[TableWrite(0, 0, ints(0, 1))],
        scorings=[Scoring(1, 1, ints(8, 9))],
        masks={1: bytes([7]) * 64},
    )
    read = ModelRunner(model, info).launch(step)
    with pytest.raises(RuntimeError, match="meta"):
        read()
