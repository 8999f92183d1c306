"""The flags of vLLM and SGLang, and what each becomes here. `radixserve flags` prints this table.

A flag that can change an answer is an `Alias` or is `Lacking`, never `Needless`. The exceptions are about images:
released versions start with them, so they still do, and the notice says what differs.

Names are separated by spaces, and have no `--`. A whole name wins over a pattern, so a new setting of ours takes its
name out of any pattern here. Among patterns the first wins.
"""

import re
from typing import NamedTuple, TypeAlias

from runtime.flags import drafts, values


class Alias(NamedTuple):
    """Other names for one of our settings. Our own name is among them if its values are converted too."""

    setting: str
    names: str
    convert: values.Conversion | None = None
    remark: str = ""
    converts_none: bool = False  # otherwise an `Engine`'s None goes straight to the setting
    takes_value: bool = False  # although the setting is a switch


class Needless(NamedTuple):
    """What we always do, or never need. It gets a notice, with a reason that holds for `--no-...` too."""

    reason: str
    names: str


class Lacking(NamedTuple):
    """It is refused, unless it is switched off, or has one of the values that ask for what we do anyway.

    A JSON object is not refused either if it has only `harmless_keys`.
    """

    advice: str
    names: str
    unless: str = ""
    harmless_keys: str = ""


Row: TypeAlias = Alias | Needless | Lacking

_BACKENDS = "fa[234] flash* flex* trtllm* cutlass* cutedsl* triton_* torch_* xformers aiter rocm* intel_* cpu_attn"
_LOADERS = "hf mistral fastsafetensors instanttensor runai_streamer"
_MACHINES = "to span machines, start the same command on each under torchrun, or run replicas with --ray-address"

TABLE: tuple[Row, ...] = (
    Alias("model_path", "model"),
    Alias("tokenizer_path", "tokenizer"),
    Alias("served_model_name", "served-model-name", values.names, "takes several names"),
    Alias(
        "context_length",
        "max-model-len context-length",
        values.context_length,
        "32k is 32,000 and 32K is 32,768; auto and -1 are the default",
    ),
    Alias(
        "chunked_prefill_size",
        "max-num-batched-tokens chunked-prefill-size",
        values.step_tokens,
        "8k and 8K too; -1 is the default",
    ),
    Alias("max_total_tokens", "max-total-tokens", values.count, "500k and 1M too"),
    Alias("max_running_requests", "max-num-seqs"),
    Alias("max_queued_requests", "max-num-queued-reqs"),
    Alias("mem_fraction_static", "gpu-memory-utilization device-memory-utilization"),
    Alias("tp_size", "tensor-parallel-size tp -tp"),
    Alias("pp_size", "pipeline-parallel-size pp -pp"),
    Alias("dp_size", "data-parallel-size dp -dp"),
    Alias("dtype", "dtype", values.dtype, "half, float, fp16, bf16 and fp32 too"),
    Alias("kv_cache_dtype", "kv-cache-dtype", values.dtype, "half, float, fp16, bf16 and fp32 too"),
    Alias("quantization", "-q"),
    Alias("disable_cuda_graph", "enforce-eager disable-decode-cuda-graph"),
    Alias("disable_radix_cache", "enable-prefix-caching", values.prefix_caching, "its opposite"),
    Alias("random_seed", "seed"),
    Alias(
        "generation_config",
        "generation-config",
        values.generation_config,
        "auto and vllm are --sampling-defaults model and openai",
    ),
    Alias("override_generation_config", "override-generation-config", values.json_object),
    Alias("override_generation_config", "preferred-sampling-params", values.preferred_sampling),
    Alias("default_chat_template_kwargs", "default-chat-template-kwargs", values.json_object),
    Alias("mm_processor_kwargs", "mm-processor-kwargs", values.json_object),
    Alias("language_model_only", "language-only disable-multimodal"),
    Alias(
        "language_model_only",
        "limit-mm-per-prompt limit-mm-data-per-request",
        values.image_limit,
        "if the limit on images is 0; any other gets a notice, and has no effect",
        converts_none=True,
        takes_value=True,
    ),
    Alias("kv_events_config", "kv-events-config", values.json_text),
    Alias("allowed_origins", "allowed-origins", values.json_text),
    Alias("log_level", "log-level", values.log_level, "in any case"),
    Alias(
        "attention_backend",
        "attention-backend",
        values.replacing(_BACKENDS, "auto", "the kernels here are our own"),
        "the peers' kernels are auto",
    ),
    Alias(
        "load_format",
        "load-format",
        values.replacing(_LOADERS, "auto", "the safetensors files for transformers are read"),
        "other readers of safetensors are auto",
    ),
    Alias(
        "schedule_policy",
        "scheduling-policy schedule-policy",
        values.replacing("dfs-weight lof random", "lpm", "the policies here are lpm and fcfs"),
        "dfs-weight, lof and random are lpm",
    ),
    Alias(
        "radix_eviction_policy",
        "radix-eviction-policy",
        values.replacing("lfu slru fifo", "auto", "the policies here are lru and adaptive"),
        "lfu, slru and fifo are auto",
    ),
    Alias(
        "speculative_algorithm",
        "speculative-algorithm speculative-algo spec-method",
        drafts.method,
        "NGRAM is suffix; so are EAGLE, NEXTN and the other draft models, with a notice",
        converts_none=True,
    ),
    Alias(
        "speculative_num_draft_tokens",
        "speculative-num-draft-tokens num-speculative-tokens spec-tokens",
        drafts.length,
        converts_none=True,
    ),
    Alias(
        "speculative_algorithm",
        "speculative-config -sc",
        drafts.vllm_config,
        "its method; its num_speculative_tokens is --speculative-num-draft-tokens",
        converts_none=True,
    ),
    Lacking(
        "merge the adapter into the weights, and serve those",
        "enable-lora lora-modules lora-paths max-loras max-lora-rank *lora*",
    ),
    Lacking(
        "put the keys into the config.json of a copy of the model's folder, which may link to the weights",
        "hf-overrides json-model-override-args rope-scaling rope-theta hf-config-path disable-sliding-window",
        unless="{}",
    ),
    Lacking(
        "only models that generate text are served",
        "task runner convert is-embedding pooler-config override-pooler-config omni diffusion-config dllm-*",
        unless="auto generate none",
    ),
    Lacking("only text and image files are read; leave it out", "enable-prompt-embeds enable-mm-embeds"),
    Lacking(_MACHINES, "nnodes -n", unless="1"),
    Lacking(_MACHINES, "data-parallel-backend -dpb", unless="mp"),
    Lacking(_MACHINES, "node-rank -r headless use-ray data-parallel-* -dp?", unless="0"),
    Lacking(
        "attention is split by head, and a replica holds the whole model; leave it out, and make --tp-size times "
        "--dp-size the number of cards",
        "enable-dp-attention enable-dp-lm-head attn-dp-size attention-data-parallel-size moe-dp-size",
        unless="1",
    ),
    Lacking(
        "a sequence is not split over ranks; leave it out, and use --tp-size or --pp-size",
        "*-context-parallel-size dcp-size attn-cp-size enable-prefill-cp -dcp -pcp",
        unless="1",
    ),
    Lacking("choose cards with --device cuda:N, or with CUDA_VISIBLE_DEVICES", "base-gpu-id", unless="0"),
    Lacking("choose cards with CUDA_VISIBLE_DEVICES", "device-ids gpu-id-step"),
    Lacking(
        "each replica runs both prefill and decode, and KV stays on its machine; use --dp-size, or --cache-dir",
        "kv-transfer-config ec-transfer-config disaggregation-* encoder-only mm-encoder-only encoder-transfer-backend",
        unless="null",
    ),
    Lacking(
        "keep KV in host memory with --host-cache-tokens, and on disk with --cache-dir",
        "enable-hierarchical-cache enable-hicache hicache-* kv-offloading-* enable-lmcache lmcache-* "
        "radix-cache-backend unified-cache-*",
    ),
    Lacking(
        "all weights stay on the device; use --quantization, --tp-size or --device cpu",
        "cpu-offload-gb cpu-offload-params offload-* kt-* enable-sleep-mode enable-memory-saver "
        "enable-weights-cpu-backup",
        unless="0 0.0",
    ),
    Lacking(
        "size the pool with --max-total-tokens or --mem-fraction-static",
        "kv-cache-memory-bytes num-gpu-blocks-override",
    ),
    Lacking(
        "use --quantization int8 or int4, or --kv-cache-dtype int8, which finds its own scales",
        "torchao-config modelopt-* quantization-config quantization-param-path kv-cache-dtype-skip-layers",
    ),
    Lacking("set HF_HUB_CACHE to that folder", "download-dir"),
    Lacking("set HF_TOKEN, or run `hf auth login`", "hf-token"),
    Lacking("use --revision for the whole model, or give --tokenizer-path a folder", "tokenizer-revision"),
    Lacking(
        "no plugins are loaded; leave it out",
        "tool-parser-plugin reasoning-parser-plugin io-processor-plugin logits-processors middleware "
        "enable-custom-logit-processor worker-cls worker-extension-cls scheduler-cls",
    ),
    Lacking("the server runs no tools; offer them in the request, and run them in the client", "tool-server"),
    Lacking(
        "the chat template alone makes the prompt; leave it out, or give another with --chat-template",
        "chat-template-content-format trust-request-chat-template hf-chat-template-name completion-template "
        "exclude-tools-when-tool-choice-none",
        unless="auto string",
    ),
    Lacking(
        "leave it out; --reasoning-parser names the format of reasoning, and a request sets its own constraints",
        "structured-outputs-config reasoning-config constrained-json-* enable-strict-thinking tool-strict-level",
        harmless_keys="backend disable_fallback disable_any_whitespace disable_additional_properties",
    ),
    Lacking("no prompt is cut, and one that is too long gets a 400; leave it out", "allow-auto-truncate"),
    Lacking("logprobs are those of the model's own distribution; leave it out", "logprobs-mode", unless="raw_logprobs"),
    Lacking("requests have no priorities; leave it out", "enable-priority-scheduling priority-scheduling-*"),
    Lacking(
        "replies cannot carry that; leave it out",
        "enable-return-* return-tokens-as-token-ids return-input-ids return-output-ids enable-watermark watermark-*",
    ),
    Lacking("a reply is always the assistant's; leave it out", "response-role", unless="assistant"),
    Lacking("each chunk of /generate holds all the output so far; leave it out", "incremental-streaming-output"),
    Lacking(
        "have the client set stream_options.include_usage",
        "enable-force-include-usage stream-response-default-include-usage",
    ),
    Lacking(
        "put a proxy in front for that",
        "uds root-path fastapi-root-path ssl-ca-certs ssl-cert-reqs ssl-ciphers ssl-keyfile-password "
        "enable-ssl-refresh allow-credentials enable-http2 grpc grpc-*",
    ),
    Lacking(
        "an allowed origin may use every method and header; leave it out",
        "allowed-methods allowed-headers",
        unless='["*"]',
    ),
    Lacking(
        "there are no traces; use /metrics and --request-log",
        "otlp-traces-endpoint collect-detailed-traces enable-trace profiler-config",
    ),
    Needless("no code from a checkpoint is ever run", "trust-remote-code code-revision model-impl"),
    Needless("tool calls and reasoning are always parsed", "enable-auto-tool-choice enable-reasoning"),
    Needless(
        "/metrics and /v1/loads are always served",
        "enable-metrics enable-metrics-* enable-server-load-tracking enable-mfu-metrics kv-cache-metrics "
        "kv-cache-metrics-sample cudagraph-metrics show-hidden-metrics-for-version",
    ),
    Needless("the buckets of the histograms are fixed", "bucket-* *-buckets"),
    Needless("usage always has the cached tokens", "enable-prompt-tokens-details enable-cache-report"),
    Needless("every reply has a request id", "enable-request-id-headers"),
    Needless("a request may always ask for its response to be stored", "enable-response-store"),
    Needless("a request may always ask for up to 128 logprobs", "max-logprobs"),
    Needless("token ids are always accepted as a prompt", "skip-tokenizer-init"),
    Needless(
        "each request gets one line in the log, without its text, unless --log-level is warning",
        "disable-log-requests enable-log-requests log-requests log-requests-* enable-log-outputs disable-log-stats "
        "max-log-len uvicorn-log-level log-level-http disable-uvicorn-access-log decode-log-interval show-time-cost "
        "disable-access-log-for-endpoints uvicorn-access-log-exclude-prefixes enable-log-deltas log-error-stack "
        "aggregate-engine-logging enable-request-time-stats-logging enable-logging-iteration-details crash-dump-folder",
    ),
    Needless("no process is bound to a NUMA node; start the server under numactl", "numa-*"),
    Needless("there are no pages of API docs", "disable-fastapi-docs enable-offline-docs"),
    Needless(
        "drafts need no model and no tuning; there are only --speculative-algorithm and --speculative-num-draft-tokens",
        "speculative-* spec-model ngram-* enable-multi-layer-eagle",
    ),
    Needless(
        "--tp-size splits every expert over the ranks, and each replica holds all experts",
        "enable-expert-parallel -ep ep ep-size expert-parallel-size enable-ep-* enable-eplb eplb-* ep-* moe-* deepep-* "
        "all2all-backend enable-deepep-moe disable-shared-experts-fusion enforce-shared-experts-fusion "
        "expert-placement-strategy init-expert-location",
    ),
    Needless(
        "prompts always run in chunks, beside the running replies; --chunked-prefill-size bounds a step",
        "enable-chunked-prefill enable-mixed-chunk max-prefill-tokens long-prefill-token-threshold "
        "max-num-partial-prefills max-long-partial-prefills enable-dynamic-chunking prefill-max-requests",
    ),
    Needless(
        "the scheduler needs no tuning",
        "async-scheduling disable-overlap-schedule num-scheduler-steps num-continuous-decode-steps "
        "schedule-conservativeness scheduler-recv-interval stream-interval enable-dbo enable-*-batch-overlap "
        "load-balance-method performance-mode sleep-on-idle disable-async-output-proc disable-chunked-prefix-cache "
        "dbo-* enable-prefill-delayer prefill-delayer-* pp-max-micro-batch-size pp-async-batch-depth",
    ),
    Needless(
        "the cache is a tree of single tokens, with no blocks",
        "block-size page-size prefix-caching-hash-algo use-v2-block-manager",
    ),
    Needless("nothing is swapped; --host-cache-tokens keeps KV in host memory", "swap-space"),
    Needless(
        "KV, windows and float32 states share one pool, with no ratio to tune",
        "mamba-* max-mamba-cache-size swa-full-tokens-ratio disable-hybrid-swa-memory disable-hybrid-kv-cache-manager "
        "enable-mamba-*",
    ),
    Needless("quantized KV always finds its own scales", "calculate-kv-scales"),
    Needless("images are seen if the model can, unless --language-model-only is given", "enable-multimodal"),
    Needless(
        "images may be scaled otherwise than it asks, which changes answers; give the settings for images to "
        "--mm-processor-kwargs",
        "mm-process-config",
    ),
    Needless(
        "no URL is fetched and no file is opened, so a request with one gets a 400; send base64 or a data URL",
        "allowed-local-media-path allowed-media-domains",
    ),
    Needless(
        "images are decoded in one way, with white behind what is transparent, and no video is seen",
        "media-io-kwargs video-pruning-*",
    ),
    Needless("an image always stays in its place among the texts", "interleave-mm-strings"),
    Needless(
        "each image is encoded alone, in a process that needs no tuning, and is cached as its KV",
        "mm-* skip-mm-profiling disable-chunked-mm-input disable-mm-preprocessor-cache keep-mm-feature-on-device "
        "disable-fast-image-processor",
    ),
    Needless(
        "the config, the tokenizer and the chat template are read from the files for transformers",
        "tokenizer-mode config-format",
    ),
    Needless(
        "loading and warming up need no tuning",
        "model-loader-extra-config safetensors-* weight-loader-* max-parallel-loading-workers ignore-patterns "
        "use-tqdm-on-load skip-server-warmup warmups",
    ),
    Needless(
        "one process serves HTTP, and tokenizes in threads",
        "api-server-count -asc tokenizer-worker-num enable-tokenizer-batch-encode disable-frontend-multiprocessing "
        "detokenizer-worker-num renderer-num-workers enable-dynamic-batch-tokenizer dynamic-batch-tokenizer-* gc-*",
    ),
    Needless(
        "ranks are local processes, or torchrun's, and use the collectives of torch",
        "distributed-executor-backend disable-custom-all-reduce enable-p2p-check enable-symm-mem enable-nccl-nvls "
        "nccl-port dist-timeout distributed-timeout-seconds enable-*-allreduce-fusion dist-init-addr nccl-init-addr "
        "master-addr master-port enable-torch-symm-mem enable-mscclpp pre-warm-nccl",
    ),
    Needless(
        "torch.compile is not used, and the sizes of CUDA graphs are chosen at start-up",
        "compilation-config -cc -O* optimization-level enable-torch-compile torch-compile-max-bs cuda-graph-* "
        "cudagraph-capture-sizes max-cudagraph-capture-size max-seq-len-to-capture disable-cuda-graph-padding "
        "*-piecewise-cuda-graph disable-prefill-cuda-graph enable-cudagraph-gc",
    ),
    Needless(
        "grammars always run on llguidance", "grammar-backend guided-decoding-backend disable-outlines-disk-cache"
    ),
    Needless(
        "the kernels here are our own, and --attention-backend chooses among them",
        "*-backend attention-config -ac kernel-config *-flashinfer-* flashinfer-* triton-attention-* "
        "disable-cascade-attn enable-flashinfer disable-flashinfer enable-fused-* kv-sharing-fast-prefill",
    ),
)

# Of the flags that are not ours, these take no value.
SWITCH = re.compile(
    r"(.*-)?(enable|disable|use)-(?!by-).*|(skip|allow|trust|is|return|exclude)-.*|.*-only"
    r"|async-scheduling|log-requests"
    r"|calculate-kv-scales|kv-cache-metrics|show-time-cost|sleep-on-idle|speculative-adaptive|headless|omni|-ep|-O.+"
    r"|incremental-streaming-output|cudagraph-metrics|log-error-stack|aggregate-engine-logging|interleave-mm-strings"
    r"|enforce-shared-experts-fusion|pre-warm-nccl|kv-sharing-fast-prefill|numa-bind|grpc"
)
