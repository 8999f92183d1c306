"""Finding a checkpoint and reading its config, without torch: the front process needs both.

A `ModelConfig` describes only models that we compute exactly. Anything else is refused by name, before its weights
are downloaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from runtime.checkpoint.files import WEIGHT_INDEX, read_json, weight_files
from runtime.errors import ConfigError

ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

_SMALL_FILES = [
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    WEIGHT_INDEX,
    "tokenizer_config.json",
    "tokenizer.json",  # last, so that a copy with a tokenizer has all of these
]

# By model type: the class in `transformers`, and that class's defaults where they are not ours.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {}),
    "mistral": ("MistralForCausalLM", {"sliding_window": 4096, "max_position_embeddings": 131072}),
    "qwen2": ("Qwen2ForCausalLM", {"sliding_window": 4096, "max_position_embeddings": 32768}),
    "qwen3": ("Qwen3ForCausalLM", {"sliding_window": 4096, "max_position_embeddings": 32768, "head_dim": 128}),
}

Count = Annotated[int, Meta(gt=0)]


class Llama3Scaling(Struct, frozen=True):
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


class ModelConfig(Struct, frozen=True, kw_only=True):
    """config.json under its own names, with the differences between families and versions worked out."""

    model_type: str
    architectures: tuple[str, ...]
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Count
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Llama3Scaling | None = None
    tie_word_embeddings: bool = False
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    dtype: str | None = None  # as the config states it
    eos_token_ids: frozenset[int]

    @classmethod
    def load(cls, folder: Path) -> Self:
        raw = read_json(folder / "config.json")
        generation = folder / "generation_config.json"
        eos_ids = _eos_ids(raw) + (_eos_ids(read_json(generation)) if generation.exists() else [])
        try:
            config = msgspec.convert({**_normalize(raw), "eos_token_ids": eos_ids}, cls)
        except KeyError as error:
            raise ConfigError(f"{folder / 'config.json'} lacks the key {error}") from None
        except (msgspec.ValidationError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise ConfigError(f"{folder / 'config.json'} is not valid: {error}") from None
        if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
            raise ConfigError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        known_ids = frozenset(token for token in config.eos_token_ids if 0 <= token < config.vocab_size)
        return msgspec.structs.replace(config, eos_token_ids=known_ids)

    def kv_bytes_per_token(self, dtype: str) -> int:
        return self.num_hidden_layers * 2 * self.num_key_value_heads * self.head_dim * ITEM_BYTES[dtype]

    @property
    def num_parameters(self) -> int:
        """Of the matrices; norms and biases add under 0.1%."""
        attention = 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim
        embeddings = self.vocab_size * (1 if self.tie_word_embeddings else 2)
        return self.hidden_size * (self.num_hidden_layers * (attention + 3 * self.intermediate_size) + embeddings)


def _eos_ids(raw: dict[str, Any]) -> list[int]:
    ids = raw.get("eos_token_id")
    return [] if ids is None else ids if isinstance(ids, list) else [ids]


def _unsupported(what: str, instead: str) -> ConfigError:
    return ConfigError(f"{what} is not supported; use {instead}")


def _normalize(raw: dict[str, Any]) -> dict[str, Any]:
    family = raw.get("model_type", "")
    architecture, defaults = _FAMILIES.get(family, ("", {}))
    stated = raw.get("architectures") or [architecture or family or "(none stated)"]
    if architecture not in stated:
        raise _unsupported(f"the architecture {stated[0]}", ", ".join(name for name, _ in _FAMILIES.values()))
    raw = defaults | raw
    _refuse_unsupported_options(raw)

    heads = raw["num_attention_heads"]
    biased = family in ("llama", "qwen3") and bool(raw.get("attention_bias"))
    return raw | {
        **_rope(raw),
        "architectures": stated,
        "num_key_value_heads": raw.get("num_key_value_heads") or heads,
        "head_dim": raw.get("head_dim") or raw["hidden_size"] // heads,
        "qkv_bias": biased or family == "qwen2",
        "output_bias": biased,
        "qk_norm": family == "qwen3",
        "dtype": raw.get("dtype") or raw.get("torch_dtype"),
    }


def _refuse_unsupported_options(raw: dict[str, Any]) -> None:
    if quantization := raw.get("quantization_config") or raw.get("quantization"):
        method = quantization.get("quant_method", "unnamed method")
        raise _unsupported(f"a quantized checkpoint ({method})", "the model's 16-bit weights")
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise _unsupported(f"the activation {raw['hidden_act']}", "a model with silu")
    if raw.get("mlp_bias"):
        raise _unsupported("mlp_bias", "a model without it")

    slides = raw["model_type"] == "mistral"
    if raw.get("use_sliding_window"):
        by_layer = raw.get("layer_types")
        slides = (
            "sliding_attention" in by_layer if by_layer else raw.get("max_window_layers", 28) < raw["num_hidden_layers"]
        )
    window = raw.get("sliding_window")
    if slides and window and window < raw["max_position_embeddings"]:
        raise _unsupported(f"sliding-window attention (sliding_window = {window})", "a model with full attention")


def _rope(raw: dict[str, Any]) -> dict[str, Any]:
    """`transformers` 5 keeps everything in `rope_parameters`; before, there were `rope_theta` and `rope_scaling`."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "llama3"):
        raise _unsupported(f"the RoPE scaling {kind}", "a model with plain or llama3 RoPE")
    if (rope.get("partial_rotary_factor") or raw.get("partial_rotary_factor") or 1) != 1:
        raise _unsupported("partial_rotary_factor", "a model that rotates whole heads")
    return {
        "rope_theta": rope.get("rope_theta") or raw.get("rope_theta") or 10000.0,
        "rope_scaling": rope if kind == "llama3" else None,
    }


def resolve(model_path: str, load_format: str = "auto") -> Path:
    """The folder of a checkpoint, downloaded if `model_path` is a hub name and the cache has no complete copy."""
    folder = Path(model_path).expanduser()
    if not folder.is_dir():
        if folder.exists() or model_path.startswith((".", "/", "~")):
            raise ConfigError(f"{model_path} is not a folder; give a Hugging Face model's name or its folder")
        folder = _from_hub(model_path, load_format)
    ModelConfig.load(folder)
    if missing := _missing_weights(folder, load_format):
        raise ConfigError(f"{model_path} has no {missing[0]}; only safetensors weights can be loaded")
    return folder


def _missing_weights(folder: Path, load_format: str) -> list[str]:
    files = [] if load_format == "dummy" else weight_files(folder)
    return [file.name for file in files if not file.exists()]


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    from huggingface_hub import utils

    were_shown = not utils.are_progress_bars_disabled()
    utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            utils.enable_progress_bars()


def _fetch(name: str, folder: Path, files: list[str]) -> None:
    """By name, since not every mirror can list a repository. A file that it lacks is for its reader to report."""
    from huggingface_hub import errors, hf_hub_download

    for file in files:
        try:
            hf_hub_download(name, file, revision=folder.name)
        except errors.RemoteEntryNotFoundError:
            pass
        except errors.LocalEntryNotFoundError as error:  # a mirror's 404 lacks the header that the client looks for
            cause = error.__cause__
            if not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404):
                raise


def _reach_hub(name: str) -> None:
    """Fail at once with no network, where a download would retry for minutes. Any answer will do."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    with suppress(errors.HfHubHTTPError):
        get_hf_file_metadata(hf_hub_url(name, "config.json"), timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _from_hub(name: str, load_format: str) -> Path:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        if isinstance(cached := try_to_load_from_cache(name, "config.json"), str):
            folder = Path(cached).parent
            has_tokenizer = (folder / "tokenizer.json").exists() and (folder / "tokenizer_config.json").exists()
            if has_tokenizer and not _missing_weights(folder, load_format):
                return folder
        else:
            _reach_hub(name)
        # The weights come last, so a copy that has them is complete, and a refusal costs no long download.
        with _no_progress_bars():  # they would bury a refusal
            folder = Path(hf_hub_download(name, "config.json")).parent
            _fetch(name, folder, _SMALL_FILES)
        ModelConfig.load(folder)
        _fetch(name, folder, _missing_weights(folder, load_format))
        return folder
    except ConfigError:
        raise
    except errors.GatedRepoError:
        raise ConfigError(f"{name} is gated; accept its terms on Hugging Face, and set HF_TOKEN") from None
    except errors.RemoteEntryNotFoundError:
        raise ConfigError(f"{name} has no config.json; give a model in the format of transformers") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(f"{name} is no folder and no Hugging Face model (a private one needs HF_TOKEN)") from None
    except Exception as error:  # the client passes on the errors of whichever HTTP library it is built on
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ConfigError(
            f"cannot download {name} ({cause}); check the name and the network, or give a folder"
        ) from None
