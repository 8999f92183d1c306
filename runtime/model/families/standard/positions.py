"""Reads how a config treats positions: its RoPE, and any dual chunks."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from runtime.checkpoint.keys import Keys, NotNegative, Positive, invalid, unsupported
from runtime.model.families.standard.sliding import FULL, SLIDING
from runtime.model.layers.rope import Divided, Dynamic, Linear, Llama3, LongRope, Proportional, Rope, Scaling, Yarn

_TRAINED = "original_max_position_embeddings"

_Scale = Callable[[Rope, Keys, int], Rope]  # takes the plain RoPE, its settings, and the trained context


def head_size(keys: Keys) -> int:
    return keys.count("head_dim", keys.count("hidden_size") // keys.count("num_attention_heads"))


def rope_settings(keys: Keys) -> Keys:
    """`transformers` 5 keeps everything in `rope_parameters`. Before, there were `rope_theta` and `rope_scaling`."""
    return keys.section(keys.spelling("rope_scaling", "rope_parameters"))


def rope(keys: Keys, *, partial: bool = False, longrope_aliases: tuple[str, ...] = ()) -> Rope:
    """`partial` says that the family can turn only some of a head's columns."""
    settings = rope_settings(keys)
    size = _even(head_size(keys))
    share = settings.number("partial_rotary_factor", keys.number("partial_rotary_factor", 1.0))
    if share != 1 and not partial:
        raise unsupported(f"partial_rotary_factor = {share} in this architecture", "a model that rotates whole heads")
    num_rotated = int(size * share)
    if num_rotated % 2 or not 0 < num_rotated <= size:
        raise invalid(f"partial_rotary_factor must leave an even number of a head's {size} columns, not {num_rotated}")
    theta = settings.number("rope_theta", keys.number("rope_theta", 10000.0))
    _check_other_spelling(keys, rope_theta=theta, partial_rotary_factor=share)
    kind = _scaling_kind(settings)
    if kind in longrope_aliases:
        kind = "longrope"
    return _scaled(keys, settings, _plain(keys, size, num_rotated, theta), kind, _SCALINGS)


def layer_rope(keys: Keys, layer_kind: str, theta: float, size: int | None = None) -> Rope:
    """For a family whose full and window layers differ. `theta` and `size` stand in for what is not stated.

    `rope_parameters` has a section for each kind of layer. Before, there was a `rope_scaling`, for full layers only.
    """
    sections = keys.section("rope_parameters")
    sections.pass_over(FULL, SLIDING)
    sections.refuse_unread()
    settings = sections.section(layer_kind)
    if keys.get("rope_scaling", dict, None) and layer_kind == FULL:
        stated = sections.get(FULL, dict, {})
        settings.pass_over(*stated)
        settings = keys.section("rope_scaling")
        settings.add_defaults(stated)
    keys.expect("partial_rotary_factor", 1)
    size = _even(size or head_size(keys))
    plain = _plain(keys, size, size, settings.number("rope_theta", theta))
    return _scaled(keys, settings, plain, _scaling_kind(settings), _SCALINGS | {"proportional": _proportional})


def _even(size: int) -> int:
    if size % 2 or not size:
        raise invalid(f"head_dim must be even and above 0, not {size}")
    return size


def _plain(keys: Keys, size: int, num_rotated: int, theta: float) -> Rope:
    keys.expect("rotary_dim", num_rotated)
    keys.expect("position_embedding_type", "rope", "rotary")
    if theta <= 1:
        raise invalid(f"rope_theta must be above 1, not {theta}")
    context = keys.count("max_position_embeddings")
    return Rope(head_size=size, num_rotated=num_rotated, theta=theta, scaling=Scaling(), max_context=context)


def _scaling_kind(settings: Keys) -> str:
    return settings.get(settings.spelling("rope_type", "type"), str, "default")


def _scaled(keys: Keys, settings: Keys, plain: Rope, kind: str, known: dict[str, _Scale]) -> Rope:
    if kind not in known:
        raise unsupported(f"the RoPE scaling {kind}", f"a model with one of {', '.join(known)}")
    scaled = known[kind](plain, settings, trained_context(keys, settings))
    settings.pass_over("finetuned", "max_position_embeddings")
    for name in "attention_factor", "partial_rotary_factor":
        if name in settings.unread():
            settings.expect(name, 1)
    settings.refuse_unread()  # whatever else stands in this section is about the maths
    return scaled


def _check_other_spelling(keys: Keys, **in_effect: float) -> None:
    """People add a `rope_scaling` to a config that has `rope_parameters`. It then hides those, theta included."""
    parameters = keys.get("rope_parameters", dict, {})
    for name, value in in_effect.items():
        if Keys(parameters, "rope_parameters.").number(name, value) != value:
            raise invalid(f"rope_scaling hides rope_parameters.{name}; put all RoPE settings into one of the two")


def trained_context(keys: Keys, settings: Keys) -> int:
    """The context before any scaling. A key at the top, as Phi-3 has it, goes before one among the RoPE settings."""
    in_settings = settings.count(_TRAINED, keys.count("max_position_embeddings"))
    return keys.count(_TRAINED, in_settings)


def _default(plain: Rope, settings: Keys, trained: int) -> Rope:
    settings.expect("factor", 1)
    return plain


def _linear(plain: Rope, settings: Keys, trained: int) -> Rope:
    factor = settings.number("factor")
    return replace(plain, scaling=Linear(factor), max_context=_stretched(plain, trained, factor))


def _dynamic(plain: Rope, settings: Keys, trained: int) -> Rope:
    factor = settings.number("factor")
    scaling = Dynamic(factor, trained_context=plain.max_context)
    return replace(plain, scaling=scaling, max_context=_stretched(plain, plain.max_context, factor))


def _llama3(plain: Rope, settings: Keys, trained: int) -> Rope:
    factor = settings.number("factor")
    few_turns = settings.number("low_freq_factor")
    many_turns = settings.number("high_freq_factor")
    return replace(plain, scaling=Llama3(factor, few_turns, many_turns, trained))


def _yarn(plain: Rope, settings: Keys, trained: int) -> Rope:
    factor = settings.number("factor", plain.max_context / trained)
    scaling = Yarn(
        factor,
        few_turns=settings.number("beta_slow", 1.0),
        many_turns=settings.number("beta_fast", 32.0),
        trained_context=trained,
        whole_pairs=settings.flag("truncate", True),
    )

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    numerator = settings.get("mscale", NotNegative, 0)
    denominator = settings.get("mscale_all_dim", NotNegative, 0)
    amplitude = gain(numerator) / gain(denominator) if numerator and denominator else gain(1)
    return replace(
        plain,
        scaling=scaling,
        # `transformers` does not know `attn_factor`, with which some models cancel the usual amplitude.
        amplitude=settings.number("attention_factor", amplitude) * settings.number("attn_factor", 1.0),
        max_context=_stretched(plain, trained, factor),
    )


def _longrope(plain: Rope, settings: Keys, trained: int) -> Rope:
    short_factors = settings.get("short_factor", tuple[Positive, ...])
    long_factors = settings.get("long_factor", tuple[Positive, ...])
    num_pairs = plain.num_rotated // 2
    if not len(short_factors) == len(long_factors) == num_pairs:
        raise invalid(f"short_factor and long_factor must each have {num_pairs} numbers, one for each rotated pair")
    factor = settings.number("factor", plain.max_context / trained)
    amplitude = math.sqrt(1 + math.log(max(factor, 1), max(trained, 2)))
    return replace(
        plain,
        scaling=LongRope(short_factors, long_factors, trained),
        amplitude=settings.number("attention_factor", amplitude),
    )


def _divisors(plain: Rope, settings: Keys, trained: int) -> Rope:
    divisors = settings.get("divisors", tuple[Annotated[float, Meta(gt=0)], ...])
    if len(divisors) != plain.num_rotated // 2:
        raise invalid(f"divisors must have {plain.num_rotated // 2} numbers, one for each rotated pair")
    return replace(plain, scaling=Divided(divisors))


def _proportional(plain: Rope, settings: Keys, trained: int) -> Rope:
    share = settings.number("partial_rotary_factor", 1.0)
    if share > 1:
        raise invalid(f"partial_rotary_factor must be at most 1, not {share}")
    scaling = Proportional(settings.number("factor", 1.0), num_turning=int(share * plain.head_size // 2))
    return replace(plain, scaling=scaling)


def _stretched(plain: Rope, trained: int, factor: float) -> int:
    """People add a scaling to a config to get a longer context, and often leave `max_position_embeddings` as it was."""
    return max(plain.max_context, int(trained * factor))


_SCALINGS: dict[str, _Scale] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "divisors": _divisors,  # our own, for GGUF files
}


def dual_chunks_beyond(keys: Keys) -> int | None:
    """Qwen's models for a million tokens use plain attention up to this length, and another kind beyond it."""
    if not keys.get("dual_chunk_attention_config", dict, None):
        return None
    settings = keys.section("dual_chunk_attention_config")
    settings.pass_over(*settings.unread())
    return settings.count(_TRAINED)
