"""What a job gets where its caller said nothing: sampling settings, options of the chat template, and a seed."""

import random
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from runtime.checkpoint.files import read_json, read_optional_json
from runtime.checkpoint.gguf.index import is_derived
from runtime.config import Config
from runtime.errors import ConfigError, InvalidRequestError, suggest
from runtime.flags.values import read_object
from runtime.front.checks import check_job
from runtime.front.job import Job
from runtime.model.config import ModelConfig
from runtime.prompt.codec import Codec
from runtime.prompt.conversation import Conversation, Message, Text
from runtime.scheduling.request import SamplingParams

_FILE = "generation_config.json"
_OVERRIDE = "--override-generation-config"

# These were released with OpenAI's defaults, so their users' replies must not change.
_OPENAI_BY_DEFAULT = ("llama", "mistral", "qwen2", "qwen3")

_FILTERS = {"top_k": int, "top_p": float, "min_p": float}
_PENALTIES = {"repetition_penalty": float, "presence_penalty": float, "frequency_penalty": float}
_SETTINGS = {"temperature": float, **_FILTERS, **_PENALTIES, "max_new_tokens": int}

# What else transformers or llama.cpp would apply, each with the value at which it does nothing.
_NOT_APPLIED = {
    "max_new_tokens": 0,
    "min_new_tokens": 0,
    "num_beams": 1,
    "typical_p": 1,
    "top_h": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "mirostat": 0,
    "xtc_probability": 0,
}


class Defaults:
    def __init__(self, config: Config, model: ModelConfig, folder: Path) -> None:
        self._vocab_size = model.vocab_size
        self._seed = config.random_seed
        self._seeds: dict[str, random.Random] = {}  # by tenant, so that one tenant's replies tell nothing of another's
        self.template_options = read_object(config.default_chat_template_kwargs or "{}")
        self.sampling: dict[str, Any] = {}
        self.notice = ""  # for the operator: what the model asks for in vain

        override = _read_override(config)
        source, stored = _stored_settings(config, model, folder)
        stored = {name: value for name, value in stored.items() if name not in override}
        if "temperature" in override:
            stored.pop("do_sample", None)
        applied = set(_SETTINGS)
        if not config.generation_config:
            # A model's own limit is meant for a short demo. One from the operator bounds every reply, as in vLLM.
            applied.remove("max_new_tokens")
        fix = "correct it, replace it with --override-generation-config, or pass --sampling-defaults openai"
        self._take({name: stored.get(name) for name in (*applied, "do_sample")}, source, fix)
        self._take(override, _OVERRIDE, "correct it")

        others = [name for name, idle in _NOT_APPLIED.items() if stored.get(name) not in (None, idle)]
        if not_applied := [name for name in others if name not in applied]:
            self.notice = f"of {source}, these are not applied: {', '.join(not_applied)}"
        self._sources = []
        if self.sampling.keys() - override.keys():
            self._sources.append(source)
        if override:
            self._sources.append(_OVERRIDE)

    def __str__(self) -> str:
        if not self.sampling:
            return "OpenAI's defaults: temperature 1, and no filter or penalty"
        settings = ", ".join(f"{name} {self.sampling[name]:g}" for name in _SETTINGS if name in self.sampling)
        return f"{settings} (from {' and '.join(self._sources)})"

    def check_template_options(self, codec: Codec) -> None:
        """An option that every chat would be refused for must stop the start."""
        if self.template_options:
            try:
                codec.encode(self.for_chat(Conversation(messages=(Message("user", (Text("Hello"),)),))), "")
            except InvalidRequestError as error:
                raise ConfigError(f"--default-chat-template-kwargs: {error}") from None

    def for_job(self, job: Job) -> Job:
        if self.sampling:
            settings = {name: value for name, value in self.sampling.items() if name in job.left_open}
            limit = self.sampling.get("max_new_tokens")
            if limit is not None and limit < job.params.max_new_tokens:
                settings |= {"max_new_tokens": limit, "min_new_tokens": min(job.params.min_new_tokens, limit)}
            job = replace(job, params=replace(job.params, **settings))
        if self.template_options and job.conversation:
            job = replace(job, prompt=self.for_chat(job.conversation))
        return job

    def for_chat(self, conversation: Conversation) -> Conversation:
        options = dict(self.template_options)
        if conversation.effort is not None:  # an option would take its place
            options.pop("reasoning_effort", None)
        return replace(conversation, template_options=options | conversation.template_options)

    def next_seed(self, tenant: str) -> int:
        if self._seed is None:
            return random.getrandbits(63)
        if tenant not in self._seeds:
            self._seeds[tenant] = random.Random(self._seed)
        return self._seeds[tenant].getrandbits(63)

    def _take(self, values: dict[str, Any], source: str, fix: str) -> None:
        checked: dict[str, Any] = {}
        for name, value in values.items():
            if value is None:
                continue
            try:
                checked[name] = msgspec.convert(value, _SETTINGS.get(name, bool))
                if name in _SETTINGS:
                    params = SamplingParams(**{name: checked[name]})
                    check_job(Job(id="trial", tenant="trial", prompt=[], params=params), self._vocab_size)
            except (msgspec.ValidationError, InvalidRequestError) as error:
                raise ConfigError(f"{source} has a wrong {name} ({error}); {fix}") from None
        # Without sampling, transformers takes the likeliest token, whatever the temperature and the filters are.
        # That is also its default, but the peers sample unless told, and many configs rely on that.
        if checked.pop("do_sample", True) is False:
            checked = {name: value for name, value in checked.items() if name not in _FILTERS} | {"temperature": 0.0}
        self.sampling |= checked


def _read_override(config: Config) -> dict[str, Any]:
    override = read_object(config.override_generation_config or "{}")
    for name in override:
        if name not in (*_SETTINGS, "do_sample"):
            hint = suggest(name, _SETTINGS) or f"; use {', '.join(_SETTINGS)} or do_sample"
            raise ConfigError(f"{_OVERRIDE} cannot set {name[:80]!r}{hint}")
    return override


def _stored_settings(config: Config, model: ModelConfig, folder: Path) -> tuple[str, dict[str, Any]]:
    """What to call the file that applies, and its content."""
    if config.generation_config is not None:
        path = Path(config.generation_config).expanduser()
        if not path.is_file():
            path /= _FILE
        if not path.exists():
            raise ConfigError(f"there is no {path}; give --generation-config auto, vllm, or a folder with such a file")
        return str(path), read_json(path)
    choice = config.sampling_defaults
    if choice == "openai" or (choice == "auto" and model.model_type in _OPENAI_BY_DEFAULT):
        return "", {}
    source = "the GGUF file's general.sampling" if is_derived(folder) else f"the model's {_FILE}"
    return source, read_optional_json(folder / _FILE)
