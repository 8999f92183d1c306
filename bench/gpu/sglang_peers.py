"""SGLang's Triton kernels on the data of our cases, called as its server calls them by default.

Each gets that data in its own layout before the clock starts, and its result is checked against our reference.
On NVIDIA cards SGLang often prefers CUDA libraries to these kernels, so this says nothing of its speed as a server.
"""

import math
from functools import partial
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from bench.gpu import sglang
from bench.gpu.attention import Attention
from bench.gpu.card import Card
from bench.gpu.cases import Peer, compare
from bench.gpu.delta import Delta
from bench.gpu.products import Experts, Product
from bench.gpu.weights import RandomWeight

_MAX_KV_SPLITS = 8
_AWQ_GROUP = 128


def _kernels(card: Card, name: str) -> Any:
    assert card.sglang
    return sglang.load(card.sglang, f"kernels.ops.{name}")


def _half(card: Card, tensor: Tensor) -> Tensor:
    """Some of the kernels take only 16 bits, and the interpreter cannot multiply bfloat16."""
    return tensor.to(card.dtype if card.is_real else torch.float16).contiguous()


def _bounds(card: Card, count: int, length: int) -> Tensor:
    """Where each of `count` sequences of this length starts, and where the last ends."""
    return torch.arange(count + 1, dtype=torch.int32, device=card.device) * length


def decode_attention(card: Card, case: Attention) -> Peer:
    q = case.store()
    num_rows, num_heads, size = q.shape
    keys, values = case.pool.transpose(1, 2).contiguous()  # [slots, KV heads, size]
    context = case.batch.table.shape[1]
    bounds = _bounds(card, num_rows, context)
    slots = case.batch.table.flatten().long()
    out = torch.empty_like(q)
    parts = q.new_empty(num_rows, num_heads, _MAX_KV_SPLITS, size, dtype=torch.float32)
    sums = parts.new_empty(parts.shape[:3])

    splits = bounds.new_empty(num_rows)
    sizes = num_rows, 1, num_heads, keys.shape[1], _MAX_KV_SPLITS, card.launcher.chip.num_processors
    choose_splits = _kernels(card, "attention.metadata").get_num_kv_splits_triton
    choose_splits[(1,)](splits, bounds.diff(), *sizes, MAX_NUM_SEQ=256)
    attend = _kernels(card, "attention.decode_attention").decode_attention_fwd

    def run() -> Tensor:
        arguments = q, keys, values, out, bounds, slots, parts, sums, splits, _MAX_KV_SPLITS
        attend(*arguments, sm_scale=size**-0.5, k_scale=1.0, v_scale=1.0, use_pdl=card.launcher.chip.can_chain)
        return out

    return Peer(run, compare(run().flatten(1), case.expected(q)), stands_for=("attend", "merge"))


def extend_attention(card: Card, case: Attention) -> Peer:
    """One whole prompt. SGLang reads the new tokens' KV in one piece, and not through their slots."""
    q = case.store()
    keys, values = case.pool[:, :, case.batch.table[0]].transpose(1, 2).contiguous()
    bounds = _bounds(card, 1, len(q))
    no_prefix = _bounds(card, 1, 0), case.batch.slots.long()
    out = torch.empty_like(q)
    attend = _kernels(card, "attention.extend_attention").extend_attention_fwd

    def run() -> Tensor:
        masks = {"custom_mask": None, "is_causal": True, "mask_indptr": None}
        arguments = q, keys, values, out, keys, values, bounds, *no_prefix
        attend(*arguments, **masks, max_len_extend=len(q), k_scale=1.0, v_scale=1.0)
        return out

    return Peer(run, compare(run().flatten(1), case.expected(q)), stands_for=("attend", "merge"))


class _Recurrence:
    """The inputs and the result of the recurrence alone. Torch does the convolution before it, and the norm after."""

    def __init__(self, card: Card, case: Delta) -> None:
        self._case = case
        rule = case.rule
        heads = rule.heads
        widths = [heads.conv_channels, heads.num_value * heads.value_size, heads.num_value, heads.num_value]
        raw, self._z, self.b, self.a = case.projected.split(widths, 1)
        matrices, recent = case.states()
        window = torch.cat([recent, raw.float().unflatten(0, (len(recent), -1))], 1)
        convolved = (window.unfold(1, heads.conv_width, 1) * rule.conv.T).sum(3)
        self.qkv = _half(card, functional.silu(convolved).flatten(0, 1))
        self.matrices = matrices.mT.contiguous()
        self.rows = torch.arange(len(matrices), dtype=torch.int32, device=card.device)

    def error(self, out: Tensor) -> float:
        rule = self._case.rule
        by_head = out.float().reshape(len(self._z), rule.heads.num_value, -1)
        normed = functional.rms_norm(by_head, by_head.shape[2:], rule.gain, rule.eps).flatten(1)
        return compare(normed * functional.silu(self._z.float()), self._case.expected(), tolerance=0.05)


def delta_decode(card: Card, case: Delta) -> Peer:
    rule = case.rule
    heads = rule.heads
    data = _Recurrence(card, case)
    gates = data.a, data.b, rule.decay_rate.log(), rule.decay_bias
    out = data.qkv.new_empty(len(data.qkv), 1, heads.num_value, heads.value_size)
    recur = _kernels(card, "attention.fla.fused_recurrent").fused_recurrent_gated_delta_rule_packed_decode

    def run() -> Tensor:
        recur(data.qkv, *gates, heads.key_size**-0.5, data.matrices, out, data.rows, use_qk_l2norm_in_kernel=True)
        return out

    return Peer(run, data.error(run()), stands_for=("recur",))


def delta_prefill(card: Card, case: Delta) -> Peer:
    """One prompt, in the chunked form."""
    rule = case.rule
    heads = rule.heads
    data = _Recurrence(card, case)
    counts = heads.num_key, heads.num_key, heads.num_value
    parts = data.qkv.split([heads.num_key * heads.key_size] * 2 + [heads.num_value * heads.value_size], 1)
    q, k, v = (part.unflatten(1, (count, -1))[None].contiguous() for part, count in zip(parts, counts, strict=True))
    log_decay = -rule.decay_rate * functional.softplus(data.a.float() + rule.decay_bias)
    gates = log_decay[None], data.b.float().sigmoid()[None]
    states = {"initial_state": data.matrices, "initial_state_indices": data.rows}
    bounds = _bounds(card, 1, len(data.qkv))
    chunked = _kernels(card, "attention.fla.chunk").chunk_gated_delta_rule
    # It would list its chunks on the host, which a graph cannot replay.
    index = _kernels(card, "attention.fla.index")
    chunk_size = _kernels(card, "attention.fla.chunk").CHUNK_SIZE
    chunks = {
        "cu_seqlens": bounds,
        "chunk_indices": index.prepare_chunk_indices(bounds, chunk_size),
        "chunk_offsets": index.prepare_chunk_offsets(bounds, chunk_size),
    }

    def run() -> Any:
        return chunked(q, k, v, *gates, **states, **chunks, use_qk_l2norm_in_kernel=True)[0]

    return Peer(run, data.error(run()), stands_for=("recur",))


def _two_to_a_byte(codes: Tensor) -> Tensor:
    """Neighbours along the last axis. The first gets the low bits."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _expert_matrices(card: Card, random: RandomWeight, *, is_gated: bool) -> dict[str, Any]:
    """SGLang has all rows of the gate before those of up, where we interleave them."""

    def ordered(rows: Tensor) -> Tensor:
        return torch.cat([rows[:, 0::2], rows[:, 1::2]], 1) if is_gated else rows

    if isinstance(random.weight, Tensor):
        return {"B": _half(card, ordered(random.weight)), "B_scale": None, "B_zp": None, "use_int4_w4a16": False}
    codes, (scales, _, zero_points) = random.rows()
    return {
        "B": _two_to_a_byte(ordered(codes)),
        "B_scale": _half(card, ordered(scales)),
        "B_zp": _two_to_a_byte(ordered(zero_points).byte().mT).mT.contiguous(),
        "use_int4_w4a16": True,
        "block_shape": [0, _AWQ_GROUP],
    }


def _sort_by_expert(chosen: Tensor, num_experts: int, tile_rows: int) -> dict[str, Tensor]:
    """Each expert's choices, padded to whole tiles. SGLang does this in a CUDA kernel, which is not on the clock."""
    experts, order = chosen.flatten().long().sort(stable=True)
    num_choices = len(order)
    counts = experts.bincount(minlength=num_experts)
    num_tiles = -(-counts // tile_rows)
    padding = num_tiles * tile_rows - counts
    places = torch.arange(num_choices, device=chosen.device) + (padding.cumsum(0) - padding)[experts]
    most_rows = num_choices + min(num_choices, num_experts) * (tile_rows - 1)
    padded = chosen.new_full((most_rows,), num_choices)
    padded[places] = order.int()
    owners = torch.repeat_interleave(num_tiles).int()
    return {
        "sorted_token_ids": padded,
        "expert_ids": functional.pad(owners, (0, math.ceil(most_rows / tile_rows) - len(owners))),
        "num_tokens_post_padded": chosen.new_tensor([len(owners) * tile_rows]),
    }


def experts(card: Card, case: Experts) -> Peer:
    """Two products, the activation and the sum, with the tiles that SGLang has tuned for this card, if it has."""
    assert card.sglang
    kernels = _kernels(card, "moe.fused_moe_triton_kernels")
    count, top_k, hidden_size, inner_size, activation = case.shape
    x = _half(card, case.x)
    chosen, weights = case.route()
    gate_up = _expert_matrices(card, case.gate_up, is_gated=True)
    down = _expert_matrices(card, case.down, is_gated=False)

    find_tiles = sglang.load(card.sglang, sglang.MOE_CONFIGS).try_get_optimal_moe_config
    kind = "int4_w4a16" if down["use_int4_w4a16"] else None
    shapes = gate_up["B"].shape, down["B"].shape
    found = find_tiles(*shapes, top_k, kind, len(x), block_shape=down.get("block_shape"), return_down_config=True)
    first_tile = dict(found[0])
    second_tile = dict(found[1][0] or first_tile)
    first_uses_tma = first_tile.pop("USE_TMA", False)
    second_uses_tma = second_tile.pop("USE_TMA", False) and found[1][0] is not None

    common = _sort_by_expert(chosen, count, first_tile["BLOCK_SIZE_M"])
    num_rows = len(common["sorted_token_ids"]) if second_uses_tma else chosen.numel()  # with TMA they stay sorted
    common |= {"topk_weights": weights, "topk_ids": chosen}
    unused = ["use_fp8_w8a8", "use_int8_w8a8", "use_int8_w8a16", "per_channel_quant", "filter_expert"]
    options = dict.fromkeys(unused, False) | {"bias": None, "A_scale": None}
    multiply = partial(kernels.invoke_fused_moe_kernel, **common, **options)
    dtype = tl.bfloat16 if card.is_real else tl.float16
    pairs = x.new_zeros(num_rows, 2 * inner_size)
    hidden = x.new_empty(num_rows, inner_size)
    results = x.new_empty(len(x), top_k, hidden_size)
    out = torch.empty_like(x)
    first = gate_up | {"config": first_tile, "b_use_tma": first_uses_tma, "c_sorted": second_uses_tma}
    second = down | {"config": second_tile, "a_use_tma": second_uses_tma, "b_use_tma": second_uses_tma}

    def run() -> Tensor:
        multiply(A=x, C=pairs, mul_routed_weight=False, top_k=top_k, compute_type=dtype, **first)
        kernels.act_and_mul_triton(pairs, hidden, first_tile, activation="silu" if activation == "silu" else "gelu")
        multiply(A=hidden, C=results, mul_routed_weight=True, top_k=1, compute_type=dtype, **second)
        kernels.moe_sum_reduce_triton(results, out, 1.0)
        return out

    return Peer(run, compare(run(), case.expected()), stands_for=("expert_matmul", "sum_choices"))


def product(card: Card, case: Product) -> Peer:
    """SGLang's only dense 4-bit product in Triton. It is meant for AMD's cards: on NVIDIA's, Marlin takes its place."""
    kernels = _kernels(card, "quantization.gptq_triton")
    x = _half(card, case.x)
    codes, (scales, _, zero_points) = case.random.rows()
    as_gptq = _two_to_a_byte(codes).contiguous().view(torch.int32).T.contiguous()
    weight = kernels.repack_gptq_w4_to_skinny(as_gptq, x.shape[1])
    zeros = _two_to_a_byte(zero_points.byte().T).flatten().view(torch.int32).view(scales.shape[1], -1).T.contiguous()
    scales = _half(card, scales)

    def run() -> Any:
        return kernels.gptq_w4a16_skinny_gemm(x, weight, scales, _AWQ_GROUP, zeros)

    return Peer(run, compare(run(), case.expected()), stands_for=("matmul", "sum_splits"))
