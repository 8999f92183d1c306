"""Each row's sampling settings, and their effect on its logits.

Settings live in host arrays by row, so a step pays only for the features that its rows use, and nothing waits for the
device. Edits are elementwise, in this order: penalties, bias, the ban on stopping early, the grammar.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radix.tokens import IntArray
from runtime.execution.draw import FusedDraw, draw, draw_settings
from runtime.execution.logprobs import LOGIT_LIMIT, finite, pick_logprobs
from runtime.execution.transfer import upload, upload_ints
from runtime.scheduling.request import Logprob
from runtime.scheduling.step import Binding

_NO_LOGPROBS = -1
_BANNED = -2 * LOGIT_LIMIT  # under every logit, yet finite: a grammar that allows only EOS overrules the ban
_NO_PENALTIES = 1.0, 0.0, 0.0
_PENALTY_TOKENS = 2**22  # in one group of rows; each takes some 40 bytes of scratch memory


class Sampler:
    def __init__(
        self,
        num_rows: int,
        context_length: int,
        vocab_size: int,
        device: torch.device,
        fused_draw: FusedDraw | None = None,
    ) -> None:
        self._vocab_size = vocab_size
        self._device = device
        self._fused_draw = fused_draw
        self._seeds = np.zeros(num_rows, np.uint64)
        self._settings = np.zeros((num_rows, 4), np.float32)
        self._num_top = np.full(num_rows, _NO_LOGPROBS)
        self._penalties = np.zeros((num_rows, 3), np.float32)  # repetition, frequency, presence
        self._edited = np.zeros(num_rows, bool)  # the row has penalties, a bias or a ban
        self._penalized = np.zeros(num_rows, bool)
        self._biased = np.zeros(num_rows, bool)
        self._banned_until = np.zeros(num_rows, np.int64)  # the first position at which a stop token may stand
        self._stop_ids = np.empty(num_rows, object)
        self._bias_ids = np.empty(num_rows, object)
        self._bias_values = np.empty(num_rows, object)
        # The tokens of each penalized row. They are on the device because the host may not have seen the last one yet.
        # A sample counts only those before its position, so a wrong draft leaves nothing to undo.
        self._tokens = torch.empty(num_rows, context_length + 1, dtype=torch.int32, device=device)
        self._prompt_lengths = np.zeros(num_rows, np.int32)

    def bind(self, binding: Binding) -> None:
        """Give a row the settings of the request that now runs in it."""
        row = binding.row
        params = binding.params
        self._seeds[row] = params.seed % 2**64
        self._settings[row] = draw_settings(params, self._vocab_size)
        self._num_top[row] = _NO_LOGPROBS if params.top_logprobs is None else min(params.top_logprobs, self._vocab_size)

        self._banned_until[row] = min(binding.num_prompt_tokens + params.min_new_tokens, 2**31)
        self._stop_ids[row] = np.array([i for i in params.stop_token_ids if 0 <= i < self._vocab_size], np.int32)
        bias = {token: value for token, value in params.logit_bias if 0 <= token < self._vocab_size}
        self._biased[row] = bool(bias)
        if bias:
            self._bias_ids[row] = np.array(list(bias))
            self._bias_values[row] = _bounded(list(bias.values()))

        penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
        self._penalized[row] = penalties != _NO_PENALTIES
        if self._penalized[row]:
            self._bind_penalties(binding)
        self._edited[row] = self._penalized[row] or self._biased[row] or params.min_new_tokens > 0

    def _bind_penalties(self, binding: Binding) -> None:
        params = binding.params
        repetition = max(params.repetition_penalty, 1 / LOGIT_LIMIT)  # logits are divided by it
        self._penalties[binding.row] = _bounded([repetition, params.frequency_penalty, params.presence_penalty])
        self._prompt_lengths[binding.row] = binding.num_prompt_tokens
        padded = np.pad(binding.tokens, (0, self._tokens.shape[1] - len(binding.tokens)))
        (self._tokens[binding.row],) = upload_ints(self._device, padded)

    def num_top_logprobs(self, row: int) -> int:
        return max(0, int(self._num_top[row]))

    def assume(self, rows: IntArray, positions: IntArray, tokens: IntArray) -> None:
        """For the next call of `sample`: these drafted tokens stand at these positions."""
        if self._penalized[rows].any():
            self._remember(upload_ints(self._device, tokens)[0], rows, positions)

    def sample(
        self, logits: Tensor, rows: IntArray, positions: IntArray, masks: dict[int, bytes]
    ) -> tuple[Tensor, Callable[[], dict[int, Logprob]]]:
        """Draw the token at `positions[i]` of `rows[i]` from `logits[i]`, which is overwritten, within `masks[i]`.

        Returns the tokens, on the device, and a function that waits for the logprobs, by i.
        """
        logits = finite(logits)
        # Logprobs are taken before any edit. Rows are grouped by how many of the top ones they want, because the order
        # in which `topk` returns ties depends on that number, and must not depend on the batch.
        num_top = self._num_top[rows]
        groups = []
        for count in set(num_top.tolist()) - {_NO_LOGPROBS}:
            members = np.flatnonzero(num_top == count)
            on_device = upload(members, self._device)
            groups.append((count, members.tolist(), on_device, logits[on_device].log_softmax(1)))

        edited = self._edited[rows].any()
        if edited:
            self._penalize(logits, rows, positions)
            self._bias(logits, rows)
            self._ban_stops(logits, rows, positions)
        if masks:
            self._constrain(logits, masks)
        tokens = draw(logits, self._settings[rows], self._seeds[rows], positions, self._fused_draw)
        if edited:
            self._remember(tokens, rows, positions)
        reads = [(members, pick_logprobs(logprobs, tokens[on], count)) for count, members, on, logprobs in groups]

        def read_logprobs() -> dict[int, Logprob]:
            by_index: dict[int, Logprob] = {}
            for members, read in reads:
                by_index.update(zip(members, read(), strict=True))
            return by_index

        return tokens, read_logprobs

    def _penalize(self, logits: Tensor, rows: IntArray, positions: IntArray) -> None:
        """Rows that are penalized together are padded to the longest, so beside a long one they go in groups."""
        members = np.flatnonzero(self._penalized[rows])
        members = members[np.argsort(-positions[members])]
        while len(members):
            group_size = max(1, _PENALTY_TOKENS // int(positions[members[0]]))
            self._penalize_group(logits, rows, positions, members[:group_size])
            members = members[group_size:]

    def _penalize_group(self, logits: Tensor, rows: IntArray, positions: IntArray, members: NDArray[np.intp]) -> None:
        """Touches only the logits of the ids in each sequence, which are far fewer than the vocabulary.

        An id that occurs twice, or beyond the sample's position, does no harm: both writes store the same value.
        """
        prompt_lengths = self._prompt_lengths[rows[members]]
        at, own_rows, prompt_ends, ends = upload_ints(
            self._device, members, rows[members], prompt_lengths, positions[members]
        )
        repetition, frequency, presence = upload(self._penalties[rows[members]], self._device).split(1, 1)

        ids = self._tokens[own_rows, : positions[members].max()].long()
        places = torch.arange(ids.shape[1], device=self._device)
        is_before = places < ends[:, None]
        is_seen = self._count(ids, is_before) > 0
        generated = self._count(ids, is_before & (places >= prompt_ends[:, None])).float()

        values = logits[at[:, None], ids]
        less_likely = torch.where(values > 0, values / repetition, values * repetition)
        values = torch.where(is_seen, less_likely, values)
        logits[at[:, None], ids] = finite(values - frequency * generated - presence * generated.sign())

    def _count(self, ids: Tensor, is_counted: Tensor) -> Tensor:
        """For each of `ids`, how often it stands at a counted place of its row."""
        counts = torch.zeros(len(ids), self._vocab_size, dtype=torch.int32, device=self._device)
        return counts.scatter_add_(1, ids, is_counted.int()).gather(1, ids)

    def _remember(self, tokens: Tensor, rows: IntArray, positions: IntArray) -> None:
        """Note the new tokens, for the penalties of later steps."""
        members = np.flatnonzero(self._penalized[rows])
        if len(members):
            at, own_rows, own_positions = upload_ints(self._device, members, rows[members], positions[members])
            self._tokens[own_rows, own_positions] = tokens[at]

    def _places(self, members: NDArray[np.integer], tokens: NDArray[np.object_]) -> tuple[Tensor, ...]:
        """Row and column indices into the logits, from an array of token ids for each member."""
        return upload_ints(self._device, members.repeat(list(map(len, tokens))), np.concatenate(tokens))

    def _bias(self, logits: Tensor, rows: IntArray) -> None:
        members = np.flatnonzero(self._biased[rows])
        if len(members):
            places = self._places(members, self._bias_ids[rows[members]])
            biased = logits[places] + upload(np.concatenate(self._bias_values[rows[members]]), self._device)
            logits[places] = finite(biased)

    def _ban_stops(self, logits: Tensor, rows: IntArray, positions: IntArray) -> None:
        members = np.flatnonzero(positions < self._banned_until[rows])
        if len(members):
            logits[self._places(members, self._stop_ids[rows[members]])] = logits.new_full((), _BANNED)

    def _constrain(self, logits: Tensor, masks: dict[int, bytes]) -> None:
        packed = np.stack([np.frombuffer(mask, np.uint8) for mask in masks.values()])
        bits = upload(packed, self._device)[:, :, None]
        allowed = (bits >> torch.arange(8, dtype=torch.uint8, device=self._device)) & 1
        forbidden = allowed.flatten(1)[:, : self._vocab_size] == 0
        at = upload(np.array(list(masks)), self._device)
        logits[at] = logits[at].masked_fill_(forbidden, -torch.inf)


def _bounded(values: list[float]) -> NDArray[np.float32]:
    return np.clip(values, -LOGIT_LIMIT, LOGIT_LIMIT).astype(np.float32)
