"""Gives the encoder an image without a front or a scheduler, or stands in for it."""

import socket

from radix.tokens import pack
from runtime.scheduling.request import PromptImage


def prompt_image(sight, data, name="the image"):
    """Only what the encoder reads is right: the file, the name and the number of features."""
    measured = sight.measure(data, name)
    inputs = pack([0, *[sight.feature_id] * measured.num_features, 0])
    return PromptImage(
        start=0, inputs=inputs, feature_id=sight.feature_id, digest=measured.digest, name=name, data=data
    )


class ZeroEncoder:
    """Stands for the encoder's process, since a scripted runner reads no features."""

    def __init__(self, *_):
        self.ready, self._wake = socket.socketpair()
        self._outcomes = []

    def wait_until_loaded(self):
        return "zeros"

    def start(self, order):
        self._outcomes.append((order.id, bytes(4 * order.image.num_features)))
        self._wake.send(b"!")

    def take_outcomes(self):
        outcomes, self._outcomes = self._outcomes, []
        if outcomes:
            self.ready.recv(len(outcomes))
        return outcomes

    def close(self):
        self.ready.close()
        self._wake.close()
