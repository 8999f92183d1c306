"""`usage.engine.loss` in a chat of pictures, on models that can resume only from a checkpoint."""

import pytest

from runtime.diagnosis.advice import ADVICE
from tests.support.chats import text
from tests.support.pictures import data_url, png
from tests.together.matrix import RUNS_ALL
from tests.together.protocols import call
from tests.together.serving import check_idle, flood, serve, stats

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not RUNS_ALL, reason="`make together` runs this")]


def showing(seed):
    image = {"type": "image_url", "image_url": {"url": data_url(png(seed=seed))}}
    return {"role": "user", "content": [image, text(f"What is in picture {seed % 10}?")]}


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_only_a_changed_picture_or_an_eviction_is_a_loss(family, models):
    with serve(model=models.plain(family)) as http:
        # The model may say only one word, so that its reply has the same tokens when it is sent back.
        word = call(http, "/tokenize", {"prompt": " the", "add_special_tokens": False})["tokens"]

        def chat(messages, **fields):
            fields |= {"max_tokens": 6, "allowed_token_ids": word, "logprobs": True}
            reply = call(http, "/v1/chat/completions", {"messages": messages} | fields)
            return reply["choices"][0], reply["usage"]

        history = []
        lengths = [1]
        for turn in range(3):
            history.append(showing(turn))
            choice, usage = chat(history)
            assert (usage["engine"]["cached_tokens"], usage["engine"]["loss"]) == (lengths[-1] - 1, None)
            assert stats(http)["encoded_images"] == turn + 1
            history.append({"role": "assistant", "content": choice["message"]["content"]})
            lengths.append(usage["total_tokens"])

        history[2] = showing(11)
        history.append({"role": "user", "content": "And now?"})
        choice, usage = chat(history)
        loss = usage["engine"]["loss"]
        assert (loss["reason"], loss["block"]) == ("messages_changed", "messages.2.content.0")
        assert loss["advice"] == ADVICE["image"]
        assert lengths[1] - 1 <= usage["engine"]["cached_tokens"] <= loss["token_offset"] < lengths[1] + 16
        assert choice == chat(history, cache_salt="cold")[0]

        flood(http)
        history += [{"role": "assistant", "content": choice["message"]["content"]}, {"role": "user", "content": "So?"}]
        engine = chat(history)[1]["engine"]
        assert engine["loss"]["reason"] == "evicted"
        assert engine["loss"]["tokens_lost"] == usage["total_tokens"] - 1 - engine["cached_tokens"]
        check_idle(http)
