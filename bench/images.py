"""A model that sees, beside `transformers`, and what the cache saves on pictures.

    python -m bench.images [--model-path NAME] [--pictures FILE ...] [--rounds 5] [--mm-processor-kwargs JSON]

This needs the `vision` extra. The pictures are drawn here, and any files are added to them. Nothing else should run
on the machine.
"""

import base64
import io
import itertools
import json
import random
import statistics
import threading
import time
from pathlib import Path
from typing import Any

import torch
import tyro
from PIL import Image, ImageDraw, ImageFont, ImageOps
from transformers import AutoModelForImageTextToText, AutoProcessor

from bench.prewarm import Turn, ask, user, words
from runtime import Engine

_QUESTIONS = "What is in this picture?", "Which colours do you see?"
_ANSWER_TOKENS = 32
_NUM_TURNS = 10


def shapes(seed: int, size: tuple[int, int] = (640, 480)) -> Image.Image:
    generator = random.Random(seed)
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    side = min(size) // 3
    for draw in (pen.ellipse, pen.rectangle):
        left, top = (generator.randrange(length - side) for length in size)
        draw((left, top, left + side, top + side), fill=generator.choice(["red", "green", "blue", "orange"]))
    return picture


def screenshot(seed: int, size: tuple[int, int]) -> Image.Image:
    picture = Image.new("RGB", size, "white")
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(28)
    pen.rectangle((0, 0, size[0], 56), fill="navy")
    pen.text((20, 12), f"Step {seed}", fill="white", font=font)
    for top in range(80, size[1] - 40, 44):
        pen.text((20, top), words((seed, top), 9), fill="black", font=font)
    return picture


def png_base64(picture: Image.Image) -> str:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def about(picture: Image.Image, question: str) -> dict[str, Any]:
    source = {"type": "base64", "media_type": "image/png", "data": png_base64(picture)}
    return user([{"type": "image", "source": source}, {"type": "text", "text": question}])


def encoded(engine: Engine) -> int:
    count: int = engine.stats()["encoded_images"]
    return count


def agreement(engine: Engine, model_path: str, settings: dict[str, Any], pictures: dict[str, Image.Image]) -> None:
    """Each side renders the prompt, processes the picture and answers by itself."""
    processor = AutoProcessor.from_pretrained(model_path, **settings)
    model = AutoModelForImageTextToText.from_pretrained(model_path, dtype=torch.float32)
    print("| Picture | Prompt tokens | Answer tokens | The same answer | Largest difference of a logprob |")
    print("|---|--:|--:|---|--:|")
    for name, picture in pictures.items():
        messages = [user([{"type": "image", "image": picture}, {"type": "text", "text": _QUESTIONS[0]}])]
        inputs = processor.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        theirs = model.generate(
            **inputs, max_new_tokens=_ANSWER_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        num_prompt_tokens = inputs["input_ids"].shape[1]
        their_tokens = theirs.sequences[0, num_prompt_tokens:]
        their_logprobs = torch.cat(theirs.logits).log_softmax(-1).gather(1, their_tokens[:, None])[:, 0].tolist()

        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        params = {"max_new_tokens": _ANSWER_TOKENS, "temperature": 0}
        ours = engine.generate(text, params, image_data=picture, return_logprob=True)["meta_info"]
        assert ours["prompt_tokens"] == num_prompt_tokens
        our_logprobs, our_tokens, _ = zip(*ours["output_token_logprobs"], strict=True)
        is_same = list(our_tokens) == their_tokens.tolist()
        difference = max(abs(first - second) for first, second in zip(our_logprobs, their_logprobs, strict=False))
        print(
            f"| {name} | {num_prompt_tokens:,} | {len(our_tokens)} | {'yes' if is_same else 'NO'} | {difference:.4f} |"
        )


def second_question(engine: Engine, rounds: int) -> None:
    pairs = []
    for seed in range(rounds):
        picture = shapes(100 + seed)
        pairs.append([ask(engine, [about(picture, question)], 1) for question in _QUESTIONS])
    first, second = zip(*pairs, strict=True)
    print("\n| Question | Prompt tokens | Hit | First token |\n|---|--:|--:|--:|")
    for name, turns in (("The first", first), ("Another, about the same picture", second)):
        print(f"| {name} | {turns[-1].prompt_tokens:,} | {turns[-1].hit:,} | {_median_s(turns) * 1000:,.0f} ms |")
    print(f"\nThe second comes {_median_s(first) / _median_s(second):.0f} times sooner.")


def screenshot_chat(engine: Engine, size: tuple[int, int], rounds: int) -> None:
    turns: list[list[Turn]] = [[] for _ in range(_NUM_TURNS)]
    num_encoded: list[set[int]] = [set() for _ in range(_NUM_TURNS)]
    for seed in range(rounds):
        messages = []
        for number in range(_NUM_TURNS):
            messages.append(about(screenshot(seed * _NUM_TURNS + number, size), "What is on the screen now?"))
            before = encoded(engine)
            turn = ask(engine, messages, 16)
            turns[number].append(turn)
            num_encoded[number].add(encoded(engine) - before)
            messages.append({"role": "assistant", "content": turn.text.strip()})
    print("\n| Turn | Prompt tokens | Hit | Images encoded | First token |\n|--:|--:|--:|--:|--:|")
    for number, (same, counts) in enumerate(zip(turns, num_encoded, strict=True), 1):
        listed = " or ".join(map(str, sorted(counts)))
        print(f"| {number} | {same[-1].prompt_tokens:,} | {same[-1].hit:,} | {listed} | {_median_s(same):.2f} s |")
    print(f"\nThe last turn takes {_median_s(turns[-1]) / _median_s(turns[1]):.2f} times as long as the second.")


def stream_beside(engine: Engine) -> None:
    """The gaps between the tokens of a text stream, before and while another request's picture is taken in."""
    params = {"max_new_tokens": 8000, "ignore_eos": True, "temperature": 1}
    arrivals = []
    done = threading.Event()

    def stream() -> None:
        for _ in engine.generate("Once upon a time", params, stream=True):
            arrivals.append(time.perf_counter())
            if done.is_set():
                return

    streamer = threading.Thread(target=stream)
    streamer.start()
    time.sleep(2)
    started = time.perf_counter()
    turn = ask(engine, [about(shapes(-1), _QUESTIONS[0])], 1)
    done.set()
    streamer.join()
    print("\n| A stream | Median gap | Longest gap |\n|---|--:|--:|")
    for name, is_beside in (("Alone", False), ("Beside a new picture", True)):
        gaps = [late - early for early, late in itertools.pairwise(arrivals) if (late > started) == is_beside]
        print(f"| {name} | {statistics.median(gaps) * 1000:.1f} ms | {max(gaps) * 1000:.0f} ms |")
    print(f"\nThat picture's first token took {turn.first_token_s:.2f} s.")


def _median_s(turns: tuple[Turn, ...] | list[Turn]) -> float:
    return statistics.median(turn.first_token_s for turn in turns)


def main(
    model_path: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    pictures: tuple[Path, ...] = (),
    rounds: int = 5,
    chat_rounds: int = 2,
    screenshot_size: tuple[int, int] = (1280, 640),  # ten of these fit SmolVLM's context
    mm_processor_kwargs: str | None = None,
) -> None:
    compared = {
        "shapes, 640 x 480": shapes(0),
        "shapes, 300 x 900": shapes(1, (300, 900)),
        "shapes, 32 x 32": shapes(2, (32, 32)),
        "a screenshot": screenshot(-1, screenshot_size),
    }
    compared |= {path.name: ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in pictures}
    with Engine(model_path=model_path, mm_processor_kwargs=mm_processor_kwargs) as engine:
        agreement(engine, model_path, json.loads(mm_processor_kwargs or "{}"), compared)
        second_question(engine, rounds)
        screenshot_chat(engine, screenshot_size, chat_rounds)
        stream_beside(engine)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
