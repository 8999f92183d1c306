"""The quality benchmark: its sums against torch's own, and its logits against those of transformers."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, kl_div

from bench.quality import base
from bench.quality.engines import own_logits
from runtime.config import Config


def test_the_figures_are_those_of_the_logits_before_they_were_stored(tmp_path):
    torch.manual_seed(0)
    chunks = torch.randint(101, (3, 40), dtype=torch.int32).numpy()
    exact = 2 * torch.randn(3, 19, 101)
    rounded = exact + 0.5 * torch.randn_like(exact)
    base.write_header(tmp_path / "base", chunks, 101)
    for logits in exact:
        base.append(tmp_path / "base", logits)
    quality = base.compare(tmp_path / "base", chunks, rounded)

    divergences = kl_div(rounded.log_softmax(2), exact.softmax(2), reduction="none").sum(2).numpy()
    loss = cross_entropy(rounded.flatten(0, 1), torch.tensor(chunks[:, 21:]).long().flatten())
    error = divergences.std(ddof=1) / math.sqrt(divergences.size)
    assert quality.divergence == pytest.approx((divergences.mean(), error), rel=1e-3)
    assert quality.same_top_percent.mean == pytest.approx(100 * (exact.argmax(2) == rounded.argmax(2)).numpy().mean())
    assert quality.perplexity.mean == pytest.approx(math.exp(loss), rel=1e-5)


@pytest.mark.slow
def test_the_logits_are_those_that_predict_the_targets(tiny_model):
    from transformers import AutoModelForCausalLM

    chunks = np.random.default_rng(0).integers(3, 100, (2, 16), np.int32)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    expected = model(torch.tensor(chunks).long()).logits[:, 8:-1]
    config = Config(model_path=str(tiny_model), device="cpu", attention_backend="torch", max_total_tokens=256)
    torch.testing.assert_close(torch.stack(list(own_logits(config, chunks))), expected, atol=0.02, rtol=0.02)
