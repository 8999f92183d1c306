"""What the GPU benchmark runs, most important first."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from bench.gpu import chats, sglang_peers, suite
from bench.gpu.attention import Attention, torch_flash
from bench.gpu.card import Card, Figures
from bench.gpu.cases import MakeCase, MakePeer, check_cases, launch_cases, time_beside_peer, time_case
from bench.gpu.delta import Delta
from bench.gpu.layers import OPERATIONS, Activation, Draw, InPlace
from bench.gpu.model_check import check_model, launch_both_modes
from bench.gpu.models import Setup, launch_model, time_model
from bench.gpu.products import Embedding, Experts, Product, SameBits
from bench.gpu.shapes import LAYOUTS, OTHER_LAYOUTS, Shapes, cut

_ALL_LAYOUTS = {"16bit": None, **LAYOUTS}
_EXPERT_LAYOUTS = {"qwen3": ("16bit", "awq"), "gemma4": ("16bit", "q4_0"), "gpt-oss": ("mxfp4",)}


class Row(NamedTuple):
    name: str
    measure: Callable[[Card], Figures]  # it raises if a check fails
    launch: Callable[[Card], None] | None = None  # makes the same launches on the `meta` device, to compile them ahead
    baseline: str | None = None  # an earlier row, to whose times this one's are compared
    warm_up: Callable[[Card], object] | None = None  # compiles a peer's kernels, by running them

    def obstacle(self, card: Card) -> str | None:
        """Why it cannot run here."""
        if self.name.startswith("sglang/") and not card.sglang:
            return "it needs --sglang"
        if self.name.startswith("sglang/delta") and not card.is_real:
            return "the interpreter cannot run these kernels of SGLang"
        return None


class Stage(NamedTuple):
    """Its rows' kernels are compiled on all cores, and then the rows run."""

    name: str
    rows: list[Row]
    limit_s: float  # for each row
    side_by_side: bool = False  # only where nothing is timed
    reuses_process: bool = True
    is_default: bool = True


def stages(shapes: Shapes) -> list[Stage]:
    default_models, other_models = _model_rows(shapes)
    return [
        Stage("kernel checks", list(_kernel_checks(shapes)), 45, side_by_side=True),
        Stage("model checks", list(_model_checks(shapes)), 90, side_by_side=True, reuses_process=False),
        Stage("kernel times", [*_attention_times(shapes), *_weight_times(shapes), *_small_times(shapes)], 20),
        Stage("whole models", default_models, 60, reuses_process=False),
        Stage("peers", list(_peer_rows(shapes)), 30),
        Stage("chats", list(_chat_rows(shapes)), 120, reuses_process=False),
        Stage("tests", [Row("tests", suite.run)], 540),
        Stage("on request", [*other_models, _sdpa_row(shapes)], 300, reuses_process=False, is_default=False),
    ]


def _checked(name: str, *makers: MakeCase) -> Row:
    return Row(f"kernel-check/{name}", partial(check_cases, makers), partial(launch_cases, makers))


def _timed(name: str, make: MakeCase, baseline: str | None = None) -> Row:
    return Row(name, partial(time_case, make), partial(launch_cases, [make]), baseline)


def _beside(name: str, make: MakeCase, make_peer: MakePeer) -> Row:
    measure = partial(time_beside_peer, make, make_peer)
    return Row(name, measure, partial(launch_cases, [make]), warm_up=lambda card: make_peer(card, make(card)))


def _decodes(shapes: Shapes, name: str) -> MakeCase:
    return partial(Attention, heads=shapes.heads[name], num_rows=shapes.batch, context=shapes.prompt, new=1)


def _prompt(shapes: Shapes, name: str) -> MakeCase:
    return partial(_decodes(shapes, name), num_rows=1, new=shapes.prompt)


def _down_product(shapes: Shapes, layout: str, num_tokens: int, kind: type[Product] = Product) -> MakeCase:
    """The last product of a layer of Qwen3.5."""
    model = shapes.models["qwen3.5"]
    shape = model["hidden_size"], model["intermediate_size"]
    return partial(kind, layout=_ALL_LAYOUTS[layout], shape=shape, num_tokens=num_tokens)


def _experts(shapes: Shapes, model: str, layout: str, num_tokens: int) -> MakeCase:
    return partial(Experts, layout=_ALL_LAYOUTS[layout], shape=shapes.experts[model], num_tokens=num_tokens)


def _small_cases(shapes: Shapes) -> dict[str, MakeCase]:
    model = shapes.models["qwen3.5"]
    shape = shapes.prompt, model["hidden_size"]
    table = cut(model)["vocab_size"], model["hidden_size"]
    return {name: partial(InPlace, operation=name, shape=shape) for name in OPERATIONS} | {
        "activation": partial(Activation, shape=(shapes.prompt, model["intermediate_size"])),
        "draw": partial(Draw, vocab_size=model["vocab_size"], num_rows=shapes.batch),
        "embedding": partial(Embedding, layout=LAYOUTS["q6_k"], shape=table, num_tokens=shapes.prompt),
        "shuffled-inputs": partial(_down_product(shapes, "awq", shapes.batch), shuffled=True),
    }


def _kernel_checks(shapes: Shapes) -> Iterator[Row]:
    for (name, heads), int8 in product(shapes.heads.items(), [False, True]):
        context = shapes.shared_prefix + 16 * shapes.draft
        step = partial(Attention, heads=heads, num_rows=3, context=context, int8=int8, far=True)
        new = shapes.prompt // 3
        steps = [partial(step, new=new, image=new // 2 * heads.sees_ahead), partial(step, new=shapes.draft)]
        steps.append(partial(step, new=1, shared=0 if heads.window else shapes.shared_prefix))
        yield _checked(f"attention-{name}{'-int8' * int8}", *steps)
    delta = partial(Delta, heads=shapes.delta_heads, num_rows=2, far=True)
    yield _checked("delta", partial(delta, new=1), partial(delta, new=shapes.prompt // 4))
    for model, layouts in _EXPERT_LAYOUTS.items():
        for layout in layouts:
            sizes = 1, shapes.batch, shapes.prompt
            yield _checked(f"experts-{model}-{layout}", *(_experts(shapes, model, layout, size) for size in sizes))
    for layout in _ALL_LAYOUTS:
        exact = partial(_down_product(shapes, layout, shapes.prompt, SameBits), deterministic=True)
        yield _checked(f"product-{layout}", _down_product(shapes, layout, 1), exact)
    batch = _down_product(shapes, "awq", shapes.batch)
    for name, other in OTHER_LAYOUTS.items():
        yield _checked(f"product-{name}", partial(batch, layout=other))
    yield _checked("product-gated", partial(batch, gated=True), partial(batch, gated=True, layout=None))
    yield _checked("small", *_small_cases(shapes).values())


def _model_checks(shapes: Shapes) -> Iterator[Row]:
    for weights, (name, model) in product(["awq", "16bit"], shapes.models.items()):
        is_small = weights == "awq"  # so int8 KV is checked with it
        setup = Setup(cut(model), weights, int8_kv=is_small, step_tokens=2048, pool_tokens=40_000)
        title = f"model-check/{name}-{weights}{'-int8kv' * is_small}"
        yield Row(title, partial(check_model, setup, shapes), partial(launch_both_modes, setup))


def _attention_times(shapes: Shapes) -> Iterator[Row]:
    for name in shapes.heads:
        yield _timed(f"decode-attention/{name}", _decodes(shapes, name))
        yield _timed(f"extend-attention/{name}", _prompt(shapes, name))
    for name in "qwen3", "qwen3.5", "gemma4-full":
        prefix = shapes.shared_prefix
        on_prefix = partial(_decodes(shapes, name), context=prefix + 2 * shapes.draft, shared=prefix)
        yield _timed(f"shared-prefix/{name}-plain", partial(on_prefix, grouped=False))
        yield _timed(f"shared-prefix/{name}", on_prefix, f"shared-prefix/{name}-plain")
    for name in "qwen3", "qwen3.5", "gemma4-full", "gemma4-window":
        for kind, make in ("decode", _decodes(shapes, name)), ("extend", _prompt(shapes, name)):
            default = f"{kind}-attention/{name}"
            yield _timed(f"deterministic/{kind}-attention-{name}", partial(make, deterministic=True), default)
        decodes = f"decode-attention/{name}"
        yield _timed(f"{decodes}-int8", partial(_decodes(shapes, name), int8=True), decodes)
    yield _timed("draft-attention/qwen3", partial(_decodes(shapes, "qwen3"), num_rows=shapes.draft, new=shapes.draft))
    far_into_context = partial(_decodes(shapes, "gemma4-window"), context=32 * shapes.prompt)
    yield _timed("decode-attention/gemma4-window-long", far_into_context, "decode-attention/gemma4-window")

    delta = partial(Delta, heads=shapes.delta_heads)
    yield _timed("delta/decode", partial(delta, num_rows=shapes.batch, new=1))
    yield _timed("delta/prefill", partial(delta, num_rows=1, new=shapes.prompt))


def _step_sizes(shapes: Shapes) -> dict[str, int]:
    return {"decode": 1, "batch": shapes.batch, "prefill": shapes.prompt}


def _weight_times(shapes: Shapes) -> Iterator[Row]:
    for step, size in _step_sizes(shapes).items():
        for model, layouts in _EXPERT_LAYOUTS.items():
            for layout in layouts:
                baseline = f"experts/{model}-16bit-{step}" if layout != layouts[0] else None
                yield _timed(f"experts/{model}-{layout}-{step}", _experts(shapes, model, layout, size), baseline)
        for layout in _ALL_LAYOUTS:
            name = f"product/{layout}-{step}"
            make = _down_product(shapes, layout, size)
            if layout in ("16bit", "awq"):
                yield _timed(name, make, f"product/16bit-{step}" if layout == "awq" else None)
                yield _timed(f"deterministic/product-{layout}-{step}", partial(make, deterministic=True), name)
            elif step != "batch":
                yield _timed(name, make, f"product/16bit-{step}")


def _small_times(shapes: Shapes) -> Iterator[Row]:
    return (_timed(f"small/{name}", make) for name, make in _small_cases(shapes).items())


def _model_rows(shapes: Shapes) -> tuple[list[Row], list[Row]]:
    """Each model in 16 and 4 bits, and then in deterministic mode. The other mixtures of flags run on request."""
    default: list[Row] = []
    others: list[Row] = []
    for int8_kv, deterministic, weights in product([False, True], [False, True], ["16bit", "awq", "int4"]):
        for name, model in shapes.models.items():
            setup = Setup(model, weights, int8_kv, deterministic)
            title = f"decode/{name}-{weights}{'-int8kv' * int8_kv}"
            baseline = None if title.endswith("16bit") else f"decode/{name}-16bit"
            if deterministic:
                title, baseline = title.replace("decode/", "deterministic/"), title
            is_default = not int8_kv and (weights == "16bit" or (weights == "awq" and not deterministic))
            row = Row(title, partial(time_model, setup, shapes), partial(launch_model, setup), baseline)
            (default if is_default else others).append(row)
    return default, others


def _peer_rows(shapes: Shapes) -> Iterator[Row]:
    for name in "qwen3", "qwen3.5":
        yield _beside(f"torch/extend-attention-{name}", _prompt(shapes, name), torch_flash)
        yield _beside(f"sglang/decode-attention-{name}", _decodes(shapes, name), sglang_peers.decode_attention)
        yield _beside(f"sglang/extend-attention-{name}", _prompt(shapes, name), sglang_peers.extend_attention)
    delta = partial(Delta, heads=shapes.delta_heads)
    yield _beside("sglang/delta-decode", partial(delta, num_rows=shapes.batch, new=1), sglang_peers.delta_decode)
    yield _beside("sglang/delta-prefill", partial(delta, num_rows=1, new=shapes.prompt), sglang_peers.delta_prefill)
    for step, size in _step_sizes(shapes).items():
        for model, layout in ("qwen3", "16bit"), ("qwen3", "awq"), ("gemma4", "16bit"):
            make = _experts(shapes, model, layout, size)
            yield _beside(f"sglang/experts-{model}-{layout}-{step}", make, sglang_peers.experts)
        yield _beside(f"sglang/product-awq-{step}", _down_product(shapes, "awq", size), sglang_peers.product)


def _chat_rows(shapes: Shapes) -> Iterator[Row]:
    llama = Setup(shapes.llama)
    yield Row("chats/radixserve", partial(chats.on_engine, llama, shapes), partial(launch_model, llama))
    yield Row("chats/transformers", partial(chats.on_transformers, shapes, True), baseline="chats/radixserve")


def _sdpa_row(shapes: Shapes) -> Row:
    return Row("chats-sdpa", partial(chats.on_transformers, shapes, False), baseline="chats/radixserve")
