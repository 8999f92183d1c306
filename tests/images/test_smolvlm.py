"""SmolVLM, with its trained weights, from a picture to an answer."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from runtime import Engine
from tests.support.pictures import writing

pytestmark = pytest.mark.real_model

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}  # the tower takes seconds for each tile, so there is one picture of one
NUM_TOKENS = 8


def test_the_answer_and_its_logprobs_are_those_of_transformers_on_a_miss_and_on_a_hit():
    processor = AutoProcessor.from_pretrained(MODEL, **ONE_TILE)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": "What is in this picture?"}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    picture = writing("OPEN")
    inputs = processor(text=prompt, images=[picture], return_tensors="pt")
    theirs = model.generate(
        **inputs, max_new_tokens=NUM_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    expected = torch.cat(theirs.logits).log_softmax(-1).max(-1)

    params = {"temperature": 0, "max_new_tokens": NUM_TOKENS}
    with Engine(model_path=MODEL, mm_processor_kwargs=json.dumps(ONE_TILE), max_total_tokens=1024) as engine:
        miss, hit = (
            engine.generate(prompt, params, image_data=picture, return_logprob=True)["meta_info"] for _ in range(2)
        )
        assert engine.stats()["encoded_images"] == 1
    logprobs, tokens, _ = zip(*miss["output_token_logprobs"], strict=True)
    assert list(tokens) == expected.indices.tolist()
    assert logprobs == pytest.approx(expected.values.tolist(), abs=0.01)
    assert hit["cached_tokens"] == hit["prompt_tokens"] - 1
    assert hit["output_token_logprobs"] == miss["output_token_logprobs"]
