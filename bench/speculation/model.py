"""The flags that name a model, and what the timed commands make of them."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tyro

from bench.speculation.figures import require_positive
from radix.tokens import unpack
from runtime.config import Config
from runtime.model.config import ModelConfig, resolve
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Conversation, Message, Text

if TYPE_CHECKING:
    from runtime.execution.runner import ModelRunner

UNNAMED = tyro.conf.arg(name="")  # for the argument that holds the options, so that their flags get no prefix


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    """A Hugging Face model name, a folder, or a GGUF file."""
    quantization: str | None = None
    """int8 or int4: quantize a 16-bit checkpoint as it loads."""
    threads: int | None = None
    """For every side. Default: the physical cores that this process may use."""
    json: bool = False
    """Print JSON instead of a table."""

    def __post_init__(self) -> None:
        require_positive(threads=self.threads)

    @cached_property
    def folder(self) -> Path:
        return resolve(self.model, quantization=self.quantization)

    @cached_property
    def codec(self) -> Codec:
        return Codec.load(self.folder, None, None)

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        return ModelConfig.load(self.folder).eos_token_ids

    def chat_prompt(self, request: str) -> list[int]:
        chat = Conversation(messages=(Message("user", (Text(request),)),))
        return unpack(self.codec.encode(chat, "bench").tokens).tolist()

    def load_runner(self, **settings: Any) -> "ModelRunner":
        from runtime.execution.loading import load_runner  # it imports torch, which `replay` does without

        settings |= {"model_path": self.model, "quantization": self.quantization, "threads": self.threads}
        return load_runner(Config(device="cpu", **settings), self.folder)
