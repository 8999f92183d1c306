"""Every setting of a server: the flags of `python -m runtime`, which are also the keywords of `Engine`."""

import math
from dataclasses import dataclass
from typing import Literal

from runtime.errors import ConfigError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

DType = Literal["auto", "float32", "float16", "bfloat16"]
KvDType = Literal["auto", "float32", "float16", "bfloat16", "int8", "fp8", "fp8_e4m3", "fp8_e5m2"]

MOST_DRAFT_TOKENS = 64

OWN_QUANTIZATIONS = "int8", "int4"
# With names that begin so, other servers are told which format a checkpoint has.
_STORED_QUANTIZATIONS = "awq", "compressed", "fbgemm", "fp8", "gguf", "gptq", "modelopt", "moe_wna16", "mxfp4", "w8a8"


def named_kv_dtype(name: KvDType, default: str) -> str:
    """Other servers' names for KV of one byte select ours."""
    if name == "auto":
        return default
    return "int8" if name.startswith("fp8") else name


def kv_dtype_notice(name: KvDType) -> str:
    if not name.startswith("fp8"):
        return ""
    return f"--kv-cache-dtype {name} selects int8, with a scale for each token and head; there is no KV in FP8"


@dataclass(frozen=True, kw_only=True)
class Config:
    """`--help` prints each field's docstring, under the comment that heads its group."""

    # The model
    model_path: str = DEFAULT_MODEL
    """A Hugging Face model name, a folder, a GGUF file, or NAME:Q4_K_M for a GGUF file on the hub."""
    revision: str | None = None
    """The branch, tag or commit of a model on Hugging Face. Default: main."""
    tokenizer_path: str | None = None
    """A Hugging Face name or a folder whose tokenizer, and chat template if it has one, replace the model's."""
    served_model_name: str | tuple[str, ...] | None = None
    """The model name in replies, and further ones for /v1/models to list. Default: the model path."""
    chat_template: str | None = None
    """A Jinja file to use in place of the model's chat template."""
    default_chat_template_kwargs: str | None = None
    """A JSON object of options for the chat template, like '{"enable_thinking": false}'. A request's own win."""
    template_date: str | None = None
    """The date for chat templates that print today's, like 2026-01-31, so that midnight spoils no prefix."""
    tool_call_parser: str | None = None
    """The format of tool calls, by its name here or in vLLM or SGLang. Default: found from the chat template."""
    reasoning_parser: str | None = None
    """The format of reasoning, by its name here or in vLLM or SGLang. Default: found from the chat template."""
    context_length: int | None = None
    """The most tokens in one sequence. Default: the model's, shrunk until the pool holds two."""
    load_format: Literal["auto", "dummy", "gguf", "safetensors"] = "auto"
    """`dummy` makes random weights, and needs only a config.json. `gguf` and `safetensors` mean `auto`."""
    language_model_only: bool = False
    """Load no image encoder. An image is then replaced by a line of text that says that it cannot be seen."""
    mm_processor_kwargs: str | None = None
    """A JSON object of settings that go over the image processor's own, like '{"do_image_splitting": false}'."""

    # Sampling defaults
    sampling_defaults: Literal["auto", "model", "openai"] = "auto"
    """Where a request's missing sampling settings come from: the model's generation_config.json, or OpenAI's defaults.
    Default: model, but openai for Llama, Mistral, Qwen2 and Qwen3."""
    generation_config: str | None = None
    """A folder whose generation_config.json gives the sampling defaults, in place of the model's."""
    override_generation_config: str | None = None
    """A JSON object of sampling defaults that go over the others, like '{"temperature": 0.6}'."""
    random_seed: int | None = None
    """Requests with no seed get the same seeds in every run, in order of arrival. Default: new ones."""

    # The server
    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = 30000
    """The port to listen on; 0 picks a free one."""
    ssl_certfile: str | None = None
    """Serve HTTPS, with the certificate chain in this PEM file."""
    ssl_keyfile: str | None = None
    """The PEM file of the certificate's key, if --ssl-certfile does not hold it."""
    allowed_origins: str | None = None
    """The origins of web pages that may call this server: a JSON list, or separated by commas. Default: none."""
    log_level: Literal["debug", "info", "warning", "error", "critical"] = "info"
    """The least severe lines that are logged."""
    request_log: str | None = None
    """A file to append a line of counts and keyed hashes to for each request, for `simulate` and `explain`."""
    watchdog_timeout: float = 300.0
    """Give up on a step, or a rank, that is stuck for so many seconds: the server exits, or replaces that replica."""

    # Device and precision
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:1` or another torch device. Default: CUDA if there is a card."""
    dtype: DType = "auto"
    """The type of the weights. Default: the checkpoint's."""
    quantization: str | None = None
    """`int8` or `int4`: quantize a 16-bit checkpoint as it loads. One that is quantized already needs no flag."""
    kv_cache_dtype: KvDType = "auto"
    """The type of the KV pool; the fp8 names select int8. Default: float16 on the CPU, the model's type on a GPU."""
    attention_backend: Literal["auto", "triton", "numba", "torch"] = "auto"
    """The kernels. Default: triton on CUDA, numba on the CPU, torch elsewhere."""
    threads: int | None = None
    """CPU threads for the kernels. Default: the physical cores that this process may use."""
    enable_deterministic_inference: bool = False
    """Make results independent of batch, chunking and cache hits. With the CPU's own kernels they always are."""
    disable_cuda_graph: bool = False
    """On a GPU, launch short steps eagerly too, instead of replaying them from CUDA graphs."""

    # Several devices
    tp_size: int = 1
    """Split each layer, and its KV, by head over so many ranks."""
    pp_size: int = 1
    """Split the layers over so many stages of a pipeline, each of --tp-size ranks."""
    dp_size: int = 1
    """Replicas behind this port. Each has a pool, a queue and tiers of its own, of the sizes that the other flags
    give. They are local processes, unless --ray-address is given."""
    ray_address: str | None = None
    """Run the replicas on this Ray cluster (`auto` or HOST:PORT), of which this machine is a node."""
    kv_events_config: str | None = None
    """Publish KV events over ZeroMQ for an outside router, with these JSON settings in vLLM's format; '{}' binds
    127.0.0.1:5557."""

    # Memory and scheduling
    max_total_tokens: int | None = None
    """The size of the KV pool, in tokens. Default: from the available memory."""
    mem_fraction_static: float | None = None
    """The share of the device's memory for weights and KV pool, from 0 to 1. Default: 0.88 on a GPU. On the CPU
    the pool takes what 8 contexts need, or 65,536 tokens if that is more, and at most half of the free memory."""
    chunked_prefill_size: int | None = None
    """The most tokens in one step. Default: 8,192 on a GPU, and 512 on the CPU."""
    max_running_requests: int | None = None
    """The most requests that run at once. Default: 256 on a GPU, and 64 on the CPU, or as many as fit."""
    max_queued_requests: int = 4096
    """The most requests that wait; further ones are refused."""
    schedule_policy: Literal["lpm", "fcfs"] = "lpm"
    """Who is admitted first: the longest cached prefix (with ageing), or the first to come."""
    radix_eviction_policy: Literal["auto", "lru", "adaptive"] = "auto"
    """What goes when the pool is full: the least recently used, or the least likely to come back. Default: lru, but
    adaptive for a model with checkpoints."""
    disable_radix_cache: bool = False
    """Reuse nothing between requests."""
    disable_prewarm: bool = False
    """Do not use idle time to compute a chat's history in the form that its template will give it next turn."""
    speculative_algorithm: Literal["auto", "suffix", "none"] = "auto"
    """Speculative decoding, which changes nothing but the time. Default: suffix, whose drafts repeat text
    that the request or its tenant has seen."""
    speculative_num_draft_tokens: int = 15
    """The most tokens in a draft, up to 64. A step takes only as many as are likely to pay."""

    # Host memory and disk
    host_cache_tokens: int = 0
    """Keep copies of KV in so many tokens of host memory, below the pool. Default: none."""
    cache_dir: str | None = None
    """Keep copies of KV, and leases, in this folder. They outlive the process."""
    cache_dir_gb: float = 20.0
    """The most GB of KV in that folder, for each replica."""
    response_store_mb: int = 512
    """The most MB that stored responses may take, in equal shares for the tenants. They are in --cache-dir if that is
    given, and otherwise in memory. 0 stores none."""
    response_store_days: float = 30.0
    """For how many days a stored response is kept."""

    # Keys and tenants
    api_key: str | None = None
    """The key of a single tenant. With no key and no tenants file there is no check."""
    tenants: str | None = None
    """A TOML file of tenants, with their keys and quotas."""
    admin_api_key: str | None = None
    """The key for routes that see or change the whole cache."""

    # Prompt caching and bills
    auto_cache: Literal["5m", "1h"] | None = None
    """Treat a chat with no marker as if it had one of this TTL at its end. A tenant's own setting wins."""
    min_cacheable_tokens: int = 1024
    """A cache_control marker on a prefix of fewer tokens is ignored."""
    lease_budget_tokens: int | None = None
    """The most tokens that markers may keep from eviction. Default: half of the pool, or of the largest tier."""
    lookback_blocks: int | None = None
    """How many content blocks a marker looks back for a cached prefix. Default: all; the hosted API has 20."""
    prompt_order: Literal["tools-first", "template"] = "tools-first"
    """On the Messages API, render tools ahead of the system text, or where the chat template puts them."""
    ttl_scale: float = 1.0
    """Multiplies every TTL: 0.01 makes 5 minutes last 3 seconds, for trying expiry."""

    @property
    def model_names(self) -> tuple[str, ...]:
        """The first is the name in replies."""
        names = self.served_model_name or self.model_path
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    @property
    def max_draft_tokens(self) -> int:
        return 0 if self.speculative_algorithm == "none" else self.speculative_num_draft_tokens

    @property
    def num_ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def num_local_replicas(self) -> int:
        """Those that are known to share one machine."""
        return 1 if self.ray_address else self.dp_size

    @property
    def is_cluster(self) -> bool:
        return self.dp_size > 1 or self.ray_address is not None

    @property
    def names_stored_quantization(self) -> bool:
        return (self.quantization or "").startswith(_STORED_QUANTIZATIONS)

    def __post_init__(self) -> None:
        """Limits that depend on the model or the machine are checked where those are known."""
        if not 0 <= self.port <= 65535:
            raise ConfigError(f"--port must be between 0 and 65535, not {self.port}")
        if self.dp_size < 1:
            raise ConfigError(f"--dp-size must be at least 1, not {self.dp_size}")
        for name in "ttl_scale", "cache_dir_gb", "response_store_days", "watchdog_timeout":
            if not 0 < (number := getattr(self, name)) < math.inf:
                raise ConfigError(f"--{name.replace('_', '-')} must be a positive number, not {number}")
        if min(self.tp_size, self.pp_size) < 1:
            raise ConfigError(f"--tp-size and --pp-size must be at least 1, not {self.tp_size} and {self.pp_size}")
        if not 0 <= (length := self.speculative_num_draft_tokens) <= MOST_DRAFT_TOKENS:
            raise ConfigError(f"--speculative-num-draft-tokens must be between 0 and {MOST_DRAFT_TOKENS}, not {length}")
        if self.quantization not in (None, *OWN_QUANTIZATIONS) and not self.names_stored_quantization:
            raise ConfigError(f"--quantization must be int8 or int4, not {self.quantization}")
        if self.cache_dir == "":
            raise ConfigError("--cache-dir is empty; name a folder, or leave the flag out")
        if self.generation_config is not None and self.sampling_defaults == "openai":
            raise ConfigError("--generation-config and --sampling-defaults openai disagree; give only one")
        for name, value in vars(self).items():
            limit = 2**63 if name == "random_seed" else 2**31
            if isinstance(value, int) and not 0 <= value < limit:
                raise ConfigError(f"--{name.replace('_', '-')} must be between 0 and {limit - 1:,}, not {value}")
