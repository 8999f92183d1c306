"""A model over several ranks, each in a thread."""

import queue
import threading
from dataclasses import replace

import numpy as np
import torch

from radix_kernels.interface import RING_MULTIPLE, Batch, States, Windows
from radix_kernels.reference import TorchBackend
from runtime.model.config import ModelConfig
from runtime.model.place import Place
from runtime.model.transformer import Transformer
from runtime.model.weights.safetensors import StoredWeights
from tests.support.driver import random_prompt
from tests.support.families import CONTEXT


class ThreadRanks:
    """The collectives between threads, which start much faster than the processes of real ranks."""

    @classmethod
    def make_all(cls, tp_size, pp_size):
        stages = [([None] * tp_size, threading.Barrier(tp_size, timeout=60)) for _ in range(pp_size)]
        inboxes = [queue.SimpleQueue() for _ in range(tp_size * pp_size)]
        places = [Place(tp_size, pp_size, rank) for rank in range(tp_size * pp_size)]
        return [cls(place, *stages[place.stage], inboxes) for place in places]

    def __init__(self, place, parts, barrier, inboxes):
        self.place, self.parts, self.barrier, self.inboxes = place, parts, barrier, inboxes

    def combine(self, part, how):
        self.parts[self.place.part] = part
        self.barrier.wait()
        combined = how(self.parts)
        self.barrier.wait()
        return combined

    def sum(self, part):
        return self.combine(part, sum)

    def join(self, part):
        return self.combine(part, lambda parts: torch.cat(parts, 1))

    def pass_on(self, states):
        self.inboxes[self.place.rank + self.place.tp_size].put(states)

    def take_over(self, states):
        return self.inboxes[self.place.rank].get(timeout=60)


def prompt_logits(folder, ranks):
    config = ModelConfig.load(folder)
    backend = TorchBackend(torch.device("cpu"), torch.float32)
    model = Transformer(config, StoredWeights(folder, config.decoder, config.quantization), "float32", backend, ranks)
    tokens = torch.tensor(random_prompt(60))
    slots = torch.arange(len(tokens))
    zero = np.zeros(1, np.int32)
    batch = Batch(slots[None], slots, slots, zero, zero, zero + len(tokens), 0)
    num_more = config.checkpoint_slots("float32")
    if config.window:
        num_more = num_more // config.window * RING_MULTIPLE
        table = len(tokens) + torch.arange(num_more).view(1, -1, RING_MULTIPLE)
        batch = replace(batch, windows=Windows(table, table[0, :, : len(tokens)].T))
    else:
        state = len(tokens) + torch.arange(num_more)
        batch = replace(batch, states=States(state[None], zero - 1, np.full(len(tokens), -1)))
    memories = model.memories(model.new_pool(len(tokens) + num_more, "float32"))
    states = model.forward(tokens, model.rope_tables(CONTEXT), memories, model.plan(batch), None)
    return model.logits(states) if model.place.is_last else None
