"""Reads the part of each weight that a layer asks for, and has the back end pack it.

A quantized matrix stays quantized, and no value in it is rounded again.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from radix_kernels.interface import Activation, Backend, ClampedGate, Matrix, PackedExperts, PackedRouter, Routing
from radix_kernels.layouts import Layout
from radix_kernels.quantized import HostMatrix, Quantized, SplitGroupError, is_alike, plain, stack
from runtime.errors import ConfigError
from runtime.model.decoder import Decoder
from runtime.model.layers.base import RouterWeights, Weight
from runtime.model.place import Place
from runtime.model.weights import Weights, keeps_types
from runtime.model.weights.sizes import common_storage

Expert: TypeAlias = tuple[HostMatrix, HostMatrix, HostMatrix]  # gate, up and down


class TensorLoader:
    def __init__(self, weights: Weights, dtype: str, backend: Backend, place: Place) -> None:
        self.place = place
        self._weights = weights
        self._backend = backend
        self._keeps_types = weights.mixes_types and keeps_types(weights, dtype, backend.device.type)
        self._dtype = torch.float32 if self._keeps_types else getattr(torch, dtype)  # for all that changes its type

    def has(self, name: str) -> bool | None:
        return self._weights.has(name)

    def is_copy(self, weight: Weight, original: Weight) -> bool:
        first = self._matrix(weight)
        second = self._matrix(original)
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            return torch.equal(first, second)
        if isinstance(first, Tensor) or isinstance(second, Tensor) or not is_alike(first, second):
            return False
        return all(map(torch.equal, _stored_bytes(first), _stored_bytes(second)))

    def rounded(self, number: float) -> float:
        return torch.tensor(number, dtype=self._backend.activation_dtype).item()

    def number(self, weight: Weight) -> float:
        return self._float32(weight).item()

    def vector(self, *weights: Weight) -> Tensor:
        return self._plain(*weights).to(self._backend.device, self._backend.activation_dtype, copy=True)

    def exact(self, *weights: Weight, convert: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        values = torch.cat([self._float32(weight) for weight in weights])
        if convert:
            values = convert(values)
        return values.to(self._backend.device).contiguous()

    def matrix(self, *weights: Weight, bias: bool = False) -> Matrix:
        biases = self._plain(*(weight.bias for weight in weights)) if bias else None
        parts = _join_neighbours([self._matrix(weight) for weight in weights])
        return self._backend.pack(parts[0] if len(parts) == 1 else parts, biases)

    def gated_matrix(self, gate: Weight, up: Weight, activation: Activation, *, bias: bool) -> Matrix:
        biases = (self._plain(gate.bias), self._plain(up.bias)) if bias else None
        return self._backend.pack_gated(self._matrix(gate), self._matrix(up), biases, activation)

    def router(self, weights: RouterWeights, routing: Routing) -> PackedRouter:
        """A router is never rounded to the model's type, because small differences decide between experts."""
        weight, *vectors = weights
        rank_bias, logit_bias, scales = (self._float32(vector) if vector else None for vector in vectors)
        matrix = self._weights.get(weight)
        if isinstance(matrix, Quantized):
            matrix = matrix.dequantize()
        return self._backend.pack_router(matrix, rank_bias, routing, logit_bias=logit_bias, expert_scales=scales)

    def experts(
        self, weights: Sequence[Iterable[Weight]], activation: Activation | ClampedGate, biases: Sequence[Weight] = ()
    ) -> PackedExperts:
        gates, ups, downs = map(self._in_one_storage, zip(*weights, strict=True))
        one_by_one = _with_steady_gates(zip(gates, ups, downs, strict=True))
        stacked_biases = None
        if biases:
            gate_bias, up_bias, down_bias = map(self._plain, biases)
            stacked_biases = gate_bias, up_bias, down_bias
        return self._backend.pack_experts(len(weights), one_by_one, activation, biases=stacked_biases)

    def _in_one_storage(self, weights: Sequence[Weight]) -> Iterator[HostMatrix]:
        """One matrix of each of a layer's experts, which a kernel needs alike."""
        storages = {self._weights.storage(weight) for weight in weights}
        if len(storages) == 1:
            return map(self._matrix, weights)
        if isinstance(common_storage(storages), Layout):
            return (self._quantized(weight).widened() for weight in weights)
        return map(self._plain, weights)

    def _matrix(self, weight: Weight) -> HostMatrix:
        part = read_part(self._weights, weight)
        return part if self._keeps_types or isinstance(part, Quantized) else part.to(self._dtype)

    def _quantized(self, weight: Weight) -> Quantized:
        part = read_part(self._weights, weight)
        assert isinstance(part, Quantized)
        return part

    def _plain(self, *weights: Weight) -> Tensor:
        parts = [plain(read_part(self._weights, weight), self._dtype) for weight in weights]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _float32(self, weight: Weight) -> Tensor:
        return plain(read_part(self._weights, weight))


def _with_steady_gates(experts: Iterable[Expert]) -> Iterator[Expert]:
    """A back end joins each gate with its up if the first expert allows that."""
    joins = None
    for gate, up, down in experts:
        if joins is None:
            joins = is_alike(gate, up)
        if joins and not is_alike(gate, up):
            raise ConfigError("an expert's gate and up group their inputs differently; use a model without desc_act")
        yield gate, up, down


def check_cuts(decoder: Decoder, weights: Weights, tp_size: int) -> None:
    """Refuse a number of ranks that would cut apart the weights which share a scale."""
    if not weights.mixes_types:
        return
    kinds = {}  # one of each, as a model may have thousands of experts
    for part in range(tp_size):
        for use in decoder.uses(Place(tp_size, rank=part), weights):
            for weight in use.weights:
                if (inputs := weight.inputs) and isinstance(storage := weights.storage(weight), Layout):
                    kinds[re.sub(r"\d+", "", weight.name), storage, inputs] = weight
    for weight in kinds.values():
        read_part(weights, weight)


def read_part(weights: Weights, weight: Weight) -> HostMatrix:
    try:
        whole = weights.get(weight)
        return _cut_quantized(whole, weight) if isinstance(whole, Quantized) else _cut_tensor(whole, weight)
    except SplitGroupError as error:
        raise ConfigError(
            f"the quantized matrix {weight.name} cannot be cut into this rank's share, because {error}; "
            "use a smaller --tp-size, or --pp-size, which cuts no matrix"
        ) from None


def _cut_quantized(matrix: Quantized, weight: Weight) -> Quantized:
    if weight.outputs is not None and weight.outputs != range(matrix.shape[0]):
        matrix = matrix.take_rows(weight.outputs)
    if weight.inputs is not None and len(weight.inputs) != matrix.shape[1]:
        matrix = matrix.take_columns(weight.inputs)
    return matrix


def _cut_tensor(part: Tensor, weight: Weight) -> Tensor:
    if isinstance(rows := weight.rows, range):
        part = part[rows.start : rows.stop]
        if num_missing := len(rows) - len(part):
            part = functional.pad(part, (0, 0, 0, num_missing))
    elif rows is not None:
        part = part[torch.tensor(rows, device=part.device)]
    if weight.transposed:
        part = part.T
    if part.numel() == math.prod(weight.own_shape):
        return part.contiguous()
    return part.clone(memory_format=torch.contiguous_format)  # a view would keep the whole tensor alive


def _join_neighbours(parts: list[HostMatrix]) -> list[HostMatrix]:
    """The same rows in as few parts as they fit."""
    runs = [[parts[0]]]
    for part in parts[1:]:
        if is_alike(runs[-1][0], part):
            runs[-1].append(part)
        else:
            runs.append([part])
    return [_join(run) for run in runs]


def _join(run: list[HostMatrix]) -> HostMatrix:
    if len(run) == 1:
        return run[0]
    if tensors := [part for part in run if isinstance(part, Tensor)]:
        return torch.cat(tensors)
    return stack([part for part in run if isinstance(part, Quantized)])


def _stored_bytes(matrix: Quantized) -> Iterator[Tensor]:
    for _, (codes, factors) in matrix.pieces():
        for tensor in codes, *factors:
            yield tensor.flatten().contiguous().view(torch.uint8)
