"""Measures every variant against one base: the 16-bit model's logprobs, on the same tokens and positions."""

import hashlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import tyro
from torch import Tensor

from bench.quality import base
from bench.quality.base import Quality
from bench.quality.engines import llama_quality, own_logits
from runtime.checkpoint.tokenizer_files import no_tokenizer_json, read_tokenizer
from runtime.config import DEFAULT_MODEL, Config
from runtime.errors import ConfigError
from runtime.execution.machine import usable_cores
from runtime.model.config import resolve

_LENGTH = 512  # of a chunk, as in llama.cpp's own tables
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "int8": ("`--quantization int8`", {"quantization": "int8"}),
    "int4": ("`--quantization int4`", {"quantization": "int4"}),
    "kv-int8": ("`--kv-cache-dtype int8`", {"kv_cache_dtype": "int8"}),
}


@dataclass(frozen=True)
class Options:
    """Measure the KL divergence of quantized models from the 16-bit one."""

    text: Path
    """A file of plain text."""
    model: str = DEFAULT_MODEL
    """The 16-bit checkpoint: a Hugging Face model name, or a folder."""
    gguf: tuple[Path, ...] = ()
    """Quantized files of the same model."""
    llama_cpp: Path | None = None
    """The folder of llama-perplexity, which then reads each of those files too."""
    variants: tuple[Literal["int8", "int4", "kv-int8"], ...] = ("int8", "int4", "kv-int8")
    """The ways in which radixserve quantizes the 16-bit checkpoint."""
    chunks: int = 8
    """So many pieces of 512 tokens, evenly spread over the text. The last 255 tokens of each are judged."""
    keep: Path | None = None
    """Keep the base and llama.cpp's figures in this folder, and use them again."""
    threads: int | None = None
    """Default: the physical cores that this process may use."""


def _check(options: Options) -> None:
    if options.chunks < 1 or (options.threads is not None and options.threads < 1):
        raise SystemExit("--chunks and --threads must be at least 1")
    if options.llama_cpp and not options.gguf:
        raise SystemExit("--llama-cpp needs --gguf")
    tools = [options.llama_cpp / "llama-perplexity"] if options.llama_cpp else []
    if missing := [str(path) for path in (options.text, *options.gguf, *tools) if not path.is_file()]:
        raise SystemExit(f"not found: {', '.join(missing)}")


def _chunks(options: Options, folder: Path) -> np.ndarray:
    """Each begins with the model's first token, if it has one, since llama-perplexity would put that there."""
    stored = read_tokenizer(folder)
    if stored is None:
        raise no_tokenizer_json(options.model)
    opening = stored.backend.encode("").ids[:1]
    tokens = stored.backend.encode(options.text.read_text("utf-8", "replace"), add_special_tokens=False).ids
    stride = len(tokens) // options.chunks
    if stride < _LENGTH:
        raise SystemExit(f"{options.text} has only {len(tokens)} tokens; give a longer text, or lower --chunks")
    starts = range(0, options.chunks * stride, stride)
    return np.array([[*opening, *tokens[start : start + _LENGTH]][:_LENGTH] for start in starts], np.int32)


def _kept(path: Path, measure: Callable[[], Quality]) -> Quality:
    if not path.exists():
        path.write_bytes(msgspec.json.encode(measure()))
    return msgspec.json.decode(path.read_bytes(), type=Quality)


def _identity(*paths: Path) -> bytes:
    """It changes when one of the files does."""
    return repr([(path.resolve(), path.stat().st_mtime_ns) for path in paths]).encode()


def _line(weights: str, engine: str, quality: Quality, note: str = "") -> str:
    estimates = zip(quality, (6, 1, 3), strict=True)
    cells = [f"{mean:.{digits}f} ± {error:.{digits}f}" for (mean, error), digits in estimates]
    return f"| {' | '.join([weights, engine, *cells, note])} |"


def _lines(options: Options, scratch: Path) -> Iterator[str]:
    threads = options.threads or usable_cores()
    folder = resolve(options.model)
    chunks = _chunks(options, folder)
    key = hashlib.sha256(_identity(*sorted(folder.iterdir())) + chunks.tobytes())
    base_file = scratch / f"{key.hexdigest()[:16]}.logits"

    def logits(model: object, **settings: Any) -> Iterator[Tensor]:
        config = Config(model_path=str(model), device="cpu", threads=threads, chunked_prefill_size=_LENGTH, **settings)
        return own_logits(config, chunks)

    def written_logits() -> Iterator[Tensor]:
        for number, each in enumerate(logits(folder)):
            if number == 0:
                base.write_header(base_file, chunks, vocab_size=each.shape[1])
            base.append(base_file, each)
            yield each

    compare = partial(base.compare, base_file, chunks)
    yield f"{options.model} on {options.text.name}: {len(chunks) * len(base.targets(chunks[0])):,} tokens judged.\n"
    yield "| Weights | Engine | Mean KL | Same top token, % | Perplexity | KL over llama.cpp's |"
    yield "|---|---|--:|--:|--:|--:|"
    yield _line("16 bits", "radixserve", _kept(base_file.with_suffix(".json"), lambda: compare(written_logits())))
    for gguf in options.gguf:
        theirs = None
        if options.llama_cpp:
            tool = options.llama_cpp / "llama-perplexity"
            kept = base_file.with_suffix(f".{hashlib.sha256(_identity(tool, gguf)).hexdigest()[:16]}.json")
            theirs = _kept(kept, partial(llama_quality, tool, gguf, base_file, _LENGTH, threads))
            yield _line(gguf.name, "llama.cpp", theirs)
        ours = compare(logits(gguf.absolute()))
        ratio = f"{ours.divergence.mean / theirs.divergence.mean:.2f}" if theirs and theirs.divergence.mean > 0 else ""
        yield _line(gguf.name, "radixserve", ours, ratio)
    for variant in options.variants:
        title, settings = _VARIANTS[variant]
        yield _line(title, "radixserve", compare(logits(folder, **settings)))


def main(options: Options) -> None:
    _check(options)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = options.keep or Path(temporary)
        scratch.mkdir(parents=True, exist_ok=True)
        for line in _lines(options, scratch):
            print(line, flush=True)


if __name__ == "__main__":
    try:
        main(tyro.cli(Options, prog="python -m bench.quality"))
    except ConfigError as error:
        sys.exit(str(error))
