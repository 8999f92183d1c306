"""Reads the sizes and options of attention, MLPs, experts and blocks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from radix_kernels.interface import Activation, Heads, Routing
from runtime.checkpoint.keys import Keys, NotNegative, invalid, unsupported
from runtime.model.decoder import Decoder
from runtime.model.families.standard import positions
from runtime.model.families.standard.sliding import ATTENTION_KINDS, Few, layer_numbers, layer_types
from runtime.model.layers.attention import Attention
from runtime.model.layers.block import Block, FeedForward, Mixer
from runtime.model.layers.branch import Branch
from runtime.model.layers.experts import Experts, SharedExpert
from runtime.model.layers.mlp import Mlp
from runtime.model.layers.rope import Rope
from runtime.model.layers.vocabulary import Vocabulary

_COUNT_KEYS = "num_experts", "num_local_experts", "n_routed_experts"

# By the names that `transformers` has for them.
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def attention(
    keys: Keys,
    rope: Rope | None = None,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: Literal["each_head", "all_heads"] | None = None,
    fused: bool = False,
    layer_kinds: tuple[str, ...] = ATTENTION_KINDS,
    num_kv_heads: int | None = None,
) -> Attention:
    """Rarer options are fields of `Attention`, which a family sets on the result with `dataclasses.replace`."""
    rope = rope or positions.rope(keys)
    size = rope.head_size
    num_heads = keys.count("num_attention_heads")
    num_kv_heads = num_kv_heads or keys.count("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise invalid("num_key_value_heads must divide num_attention_heads")
    keys.expect("qkv_bias", qkv_bias)
    for name in "use_qk_norm", "qk_norm", "qk_layernorm":
        keys.expect(name, qk_norm is not None)
    keys.expect("query_pre_attn_scalar", size, round(size / rope.query_scale**2))
    layer_types(keys, layer_kinds)
    return Attention(
        hidden_size=keys.count("hidden_size"),
        heads=Heads(num_heads, num_kv_heads, size),
        rope=rope,
        eps=_eps(keys),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
        fused=fused,
    )


def mlp(keys: Keys, width: int | None = None, *, bias: bool = False, fused: bool = False) -> Mlp:
    """A gated MLP, by default as wide as `intermediate_size`."""
    activation = keys.get("hidden_act", str, "silu")
    if activation not in _ACTIVATIONS:
        raise unsupported(f"the activation {activation} (hidden_act)", f"a model with one of {', '.join(_ACTIVATIONS)}")
    keys.expect("hidden_activation", *(name for name, same in _ACTIVATIONS.items() if same == _ACTIVATIONS[activation]))
    return Mlp(
        hidden_size=keys.count("hidden_size"),
        width=width or keys.count("intermediate_size"),
        activation=_ACTIVATIONS[activation],
        bias=bias,
        fused=fused,
    )


def experts(
    keys: Keys,
    width: int,
    routing: Routing,
    *,
    default_count: int | None = None,
    shared: SharedExpert | None = None,
    top_k_key: str = "num_experts_per_tok",
) -> Experts:
    """Each is a gated MLP of this width. `default_count` is their number if the config does not state it."""
    count_key = keys.spelling(*_COUNT_KEYS)
    count = keys.get(count_key, Few, default_count) if default_count else keys.get(count_key, Few)
    for other_key in _COUNT_KEYS:
        if keys.get(other_key, Few, count) != count:
            raise invalid(f"{count_key} and {other_key} both give the number of experts, and differ")
    group_size, left_over = divmod(count, routing.num_groups)
    if routing.num_groups > 1 and (left_over or group_size < 2 or routing.top_groups > routing.num_groups):
        raise invalid(f"n_group must divide {count_key} into groups of 2 or more, and be at least topk_group")
    if routing.top_k > group_size * min(routing.top_groups, routing.num_groups):
        raise invalid(f"{top_k_key} is {routing.top_k}, which is more experts than a token can choose from")
    keys.expect("scoring_func", routing.scoring)
    keys.expect("norm_topk_prob", routing.normalize)
    return Experts(count=count, expert=mlp(keys, width), routing=routing, shared=shared)


def block(
    keys: Keys,
    mixer: Mixer,
    feed_forward: FeedForward,
    *,
    norms_before: tuple[str | None, str | None] = ("input_layernorm", "post_attention_layernorm"),
    norms_after: tuple[str | None, str | None] = (None, None),
    gain_offset: float = 0.0,
    scale: float = 1.0,
) -> Block:
    """Each pair names the mixer's norm, and then the feed-forward part's. `scale` multiplies the output of both."""
    branch = partial(Branch, hidden_size=keys.count("hidden_size"), eps=_eps(keys), gain_offset=gain_offset)
    mixer_branch, feed_forward_branch = (
        branch(norm_before=before, norm_after=after, scale=scale)
        for before, after in zip(norms_before, norms_after, strict=True)
    )
    return Block(
        mixer=mixer, mixer_branch=mixer_branch, feed_forward=feed_forward, feed_forward_branch=feed_forward_branch
    )


def decoder(
    keys: Keys,
    blocks: Block | Iterable[Block],
    *,
    windows: Sequence[int | None] | None = None,
    gain_offset: float = 0.0,
) -> Decoder:
    """The whole model, from each layer's block, or from the one block that all layers have."""
    if isinstance(blocks, Block):
        blocks = [blocks] * len(layer_numbers(keys))
    if windows:
        blocks = [_with_window(block, window) for block, window in zip(blocks, windows, strict=True)]
    hidden_size = keys.count("hidden_size")
    tied = keys.flag("tie_word_embeddings")
    context = keys.count("max_position_embeddings")
    dual_chunks_beyond = positions.dual_chunks_beyond(keys)
    return Decoder(
        vocabulary=Vocabulary(size=keys.count("vocab_size"), hidden_size=hidden_size, tied=tied),
        blocks=tuple(blocks),
        final_norm=Branch(hidden_size=hidden_size, eps=_eps(keys), norm_before="norm", gain_offset=gain_offset),
        default_context=min(context, dual_chunks_beyond or context),
        dual_chunks_beyond=dual_chunks_beyond,
        skipped=(r"rotary_emb\.inv_freq$",),  # old checkpoints store what follows from the config
    )


def _with_window(block: Block, window: int | None) -> Block:
    assert isinstance(block.mixer, Attention)
    heads = replace(block.mixer.heads, window=window)
    return replace(block, mixer=replace(block.mixer, heads=heads))


def _eps(keys: Keys) -> float:
    return keys.get("rms_norm_eps", NotNegative)
