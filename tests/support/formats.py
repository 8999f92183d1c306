"""Rewrites a tiny checkpoint in a quantized format, beside a float32 twin with the values that it stands for.

Where the format's own library is at hand, that packs and unpacks. GPTQ is packed here, one code at a time.
"""

import json
import re
import shutil
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tests.support.families import change_tensors

LINEAR = r"^(?!.*(vision|visual|audio|multi_modal|in_proj_[ab]\.|norm)).*(_proj\w*|\.w\d|per_layer)\.weight$"
STACKED = r"experts\.(gate_up|down)_proj$"


class Format(NamedTuple):
    config: dict
    write: Callable  # takes a matrix, and returns its parts and the values that they stand for


def _noise(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(sum(shape)))


def _group_of_each_input(depth, size, shuffled):
    groups = torch.arange(depth) // size
    return groups[torch.randperm(depth, generator=torch.Generator().manual_seed(depth))] if shuffled else groups


def _compress(container, settings, weight):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**settings)
    count, depth = weight.shape
    height, width = args.block_structure or (count if args.strategy == "tensor" else 1, args.group_size or depth)
    padded = torch.nn.functional.pad(weight, (0, -depth % width, 0, -count % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low.flatten(), high.flatten()
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    qparams = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = qparams
    compressor = BaseCompressor.get_value_from_registry(container)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    parts = compressor.compress(state, scheme)
    return parts, compressor.decompress(parts, scheme)["weight"].float()


def compressed(container, **settings):
    group = {"targets": ["Linear"], "weights": settings}
    config = {"quant_method": "compressed-tensors", "format": container, "config_groups": {"group_0": group}}
    config |= {"ignore": ["lm_head"], "sparsity_config": {}, "transform_config": {}}
    return Format(config, partial(_compress, container, settings))


def compressed_act_order():
    """The library no longer writes these."""

    def write(weight):
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        groups = _group_of_each_input(weight.shape[1], 32, shuffled=True)
        scales = (1 + _noise(9, len(weight), weight.shape[1] // 32)) * weight.std() / 12
        codes = (weight / scales[:, groups]).round().clamp(-8, 7)
        parts = {"weight_packed": pack_to_int32(codes.to(torch.int8), 4), "weight_scale": scales}
        return parts | {"weight_g_idx": groups.int()}, codes * scales[:, groups]

    return Format(compressed("pack-quantized", num_bits=4, group_size=32, actorder="group").config, write)


def _write_fp8(settings, weight):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    stored = Fp8Quantize(quantizer).convert({"matrix.weight": weight})
    parts = {name.removeprefix("matrix."): tensor for name, tensor in stored.items()}
    wide = parts | {"weight_scale_inv": parts["weight_scale_inv"].float()}
    return parts, Fp8Dequantize(quantizer).convert(wide)["weight"]


def fp8(**settings):
    return Format({"quant_method": "fp8", **settings}, partial(_write_fp8, settings))


def respelled(format, config, **changes):
    """The same values under another writer's names. Each change makes a part from the old ones, or is None."""

    def write(weight):
        parts, values = format.write(weight)
        parts = parts | {name: change and change(parts) for name, change in changes.items()}
        return {name: part for name, part in parts.items() if part is not None}, values

    return Format(config, write)


def _words(codes, bits):
    """Along the first axis, the first code in the lowest bits. A code of -1 borrows from its neighbour."""
    fields = codes.long().unflatten(0, (-1, 32 // bits))
    return sum(fields[:, place] << bits * place for place in range(32 // bits)).int()


def _write_gptq(bits, size, symmetric, shuffled, less, weight):
    count, depth = weight.shape
    groups = _group_of_each_input(depth, size if size > 0 else depth, shuffled)
    shape = int(groups.max()) + 1, count
    scales = ((4 + _noise(5, *shape)) * weight.std() / 2**bits).half()
    zeros = torch.full(shape, 2 ** (bits - 1)) if symmetric else _noise(2**bits, *shape)
    codes = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 2**bits - 1)
    parts = {"qweight": _words(codes, bits), "qzeros": _words(zeros.T - less, bits).T, "scales": scales}
    return parts | {"g_idx": groups.int()}, (scales[groups].float() * (codes - zeros[groups])).T


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq"):
    config = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    config |= {"quant_method": "gptq", "checkpoint_format": checkpoint_format}
    return Format(config, partial(_write_gptq, bits, group_size, sym, desc_act, int(checkpoint_format == "gptq")))


def _write_awq(weight):
    """Random words, and what compressed-tensors' converter makes of them."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter

    count, depth = weight.shape
    parts = {
        "qweight": _noise(2**32, depth, count // 8).int(),
        "qzeros": _noise(2**32, depth // 32, count // 8).int(),
        "scales": ((4 + _noise(5, depth // 32, count)) * weight.std() / 40).half(),
    }
    converter = AutoAWQConverter(group_size=32)
    converted = converter.process({f"matrix.{name}": part for name, part in parts.items()})
    state = {name.removeprefix("matrix."): part for name, part in converted.items()}
    state["weight_scale"] = state["weight_scale"].float()
    (scheme,) = converter.update_config(None).config_groups.values()
    return parts, BaseCompressor.get_value_from_registry("pack-quantized").decompress(state, scheme)["weight"]


def _write_nvfp4(weight):
    """The library's `decompress` would round to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    parts, rounded = _compress("nvfp4-pack-quantized", _NVFP4, weight)
    levels = unpack_fp4_from_uint8(parts["weight_packed"], *weight.shape).float()
    values = levels * (parts["weight_scale"].float() / parts["weight_global_scale"]).repeat_interleave(16, 1)
    torch.testing.assert_close(values, rounded, atol=0, rtol=0.01)
    return parts, values


def _one(parts):
    return torch.tensor(1.0)


def modelopt(algorithm, **settings):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **settings}


_FP4 = {"num_bits": 4, "type": "float"}
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_MX = {"group_size": 32, "scale_dtype": "torch.uint8", "zp_dtype": "torch.uint8"}

FORMATS = {
    "w4a16": compressed("pack-quantized", num_bits=4, group_size=32),
    "w4a16-zeros": compressed("pack-quantized", num_bits=4, group_size=16, symmetric=False),
    "w4a16-act-order": compressed_act_order(),
    "w8a16": compressed("pack-quantized", num_bits=8, strategy="channel"),
    "w8a16-zeros": compressed("pack-quantized", num_bits=8, group_size=64, symmetric=False),
    "w8a8": compressed("int-quantized", num_bits=8, strategy="channel"),
    "naive-zeros": compressed("naive-quantized", num_bits=4, strategy="tensor", symmetric=False),
    "float-tensor": compressed("float-quantized", num_bits=8, type="float", strategy="tensor"),
    "float-channel": compressed("float-quantized", num_bits=8, type="float", strategy="channel"),
    "float-block": compressed("float-quantized", num_bits=8, type="float", strategy="block", block_structure=[96, 96]),
    "mxfp8": compressed("mxfp8-quantized", num_bits=8, type="float", **_MX),
    "mxfp4": compressed("mxfp4-pack-quantized", **_FP4, **_MX),
    "nvfp4": compressed("nvfp4-pack-quantized", **_NVFP4)._replace(write=_write_nvfp4),
    "fp8-block": fp8(weight_block_size=[16, 64]),
    "fp8-powers-of-two": fp8(weight_block_size=[64, 64], scale_fmt="ue8m0"),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, _write_awq),
    "gptq": gptq(),
    "gptq-zeros-act-order": gptq(sym=False, desc_act=True),
    "gptq-v2-whole-rows": gptq(group_size=-1, sym=False, checkpoint_format="gptq_v2"),
    "gptq-8": gptq(bits=8),
    "gptq-8-zeros": gptq(bits=8, group_size=96, sym=False),
}
FORMATS |= {
    "fp8-mistral": respelled(
        FORMATS["float-tensor"],
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
        weight_scale=None,
        weight_scale_inv=lambda parts: parts["weight_scale"].squeeze(),
        activation_scale=_one,
    ),
    "fp8-fbgemm": respelled(FORMATS["float-channel"], {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "gptq-mislabelled": respelled(gptq(checkpoint_format="gptq_v2"), gptq().config),
    "modelopt-fp8": respelled(FORMATS["float-tensor"], modelopt("FP8"), input_scale=_one),
    "modelopt-fp8-channel": respelled(
        FORMATS["float-channel"],
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        weight_scale=lambda parts: parts["weight_scale"].flatten(),
    ),
    "modelopt-fp8-block": respelled(
        fp8(weight_block_size=[128, 128]),
        modelopt("FP8_PB_WO"),
        weight_scale=lambda parts: parts["weight_scale_inv"][:, None, :, None],
        weight_scale_inv=None,
    ),
    "modelopt-nvfp4": respelled(
        FORMATS["nvfp4"],
        modelopt("NVFP4"),
        weight=lambda parts: parts["weight_packed"],
        weight_scale_2=lambda parts: 1 / parts["weight_global_scale"].squeeze(),
        input_scale=_one,
        weight_packed=None,
        weight_global_scale=None,
    ),
}


def change_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def quantize(folder, config, formats, transposed=False):
    """`formats` maps patterns of names to formats, and the first that matches counts. Returns the twin's folder."""
    twin = shutil.copytree(folder, folder.with_name(f"{folder.name}-twin"))
    values = {}

    def changes(tensors):
        stored = {}
        for name, tensor in tensors.items():
            format = next((format for pattern, format in formats.items() if re.search(pattern, name)), None)
            if format is None:
                continue
            if tensor.ndim == 2:
                parts, values[name] = format.write(tensor.float())
                named = {name.removesuffix("weight") + part: each for part, each in parts.items()}
            else:
                named, values[name] = _write_stack(name, format, tensor.float(), transposed)
            stored |= {name: None} | {name: part.contiguous() for name, part in named.items()}
        return stored

    change_tensors(folder, changes)
    change_config(folder, quantization_config=config)
    change_tensors(twin, lambda tensors: {name: each.float().contiguous() for name, each in (tensors | values).items()})
    return twin


def _write_stack(name, format, stack, transposed):
    def turned(matrix):
        return matrix.T if transposed and matrix.ndim == 2 else matrix

    parts, values = zip(*(format.write(turned(matrix).contiguous()) for matrix in stack), strict=True)
    endings = {"weight": "", "weight_scale_inv": "_scale_inv", "weight_packed": ".weight_packed"}
    named = {name + endings.get(part, f"_{part}"): torch.stack([turned(e[part]) for e in parts]) for part in parts[0]}
    return named, torch.stack([turned(matrix) for matrix in values])


def quantize_as(folder, name, transposed=False):
    format = FORMATS[name]
    return quantize(folder, format.config, {LINEAR: format, STACKED: format}, transposed)
