"""A world that also has images in its prompts. Encodes come late or fail, and race with all the other actions.

In half of the worlds, attention runs both ways inside an image. The bounds on features are as small as one image.
This is a world of its own, so that the seeds of the planted bugs keep their meaning.
"""

from dataclasses import replace

from radix.image_keys import HASH_TOKENS, is_image_key
from radix.invariants import require
from radix.tokens import common_length, pack
from runtime.scheduling.request import Admitted, Finished
from runtime.scheduling.step import image_slots
from tests.support.fake_images import feature_places, picture
from tests.support.simulation.prewarm import PrewarmWorld

ONLY_BEYOND_THE_HIT = "no image inside the hit is encoded"
WHOLE_HASH = "no hit ends inside an image's hash"
FEATURES_ARE_ITS_OWN = "features are those that were encoded for the same owner since the last flush"
OWN_BLOCK = "an error names the request's own block"

_CAT = picture("cat", 9)
_PICTURES = [
    _CAT,
    picture("cat's twin", 9, starts_like=_CAT),
    picture("dot", HASH_TOKENS),
    picture("dog", 6),
    picture("map", 20),
]
_DAMAGED = picture("damaged", 7)
_BLOCK_TOKENS = 20
_MAX_PROMPT = 47


class ImageWorld(PrewarmWorld):
    def _boot(self):
        if "image_block_tokens" not in self.limits:
            self._add_images()
        super()._boot()
        images = self.harness.scheduler.images
        images.max_held_bytes, images.store.max_kept_bytes = self.bounds
        self.harness.on_encode = self._check_order
        self.ordered = set()  # each owner and digest, since the last flush
        self.before_a_flush = set()  # requests that may have features from then

    def _add_images(self):
        rng = self.rng
        limits = self.limits
        block = limits["image_block_tokens"] = rng.choice([0, _BLOCK_TOKENS])
        if block:
            limits["step_tokens"] = max(limits["step_tokens"], block + limits["max_rows"])
            limits["capacity"] += image_slots(block, limits["checkpoint_slots"], limits["window"])
        self.bounds = rng.choice([1, 200, 10**6]), rng.choice([0, 150, 10**6])
        self.texts = [self._illustrated(self._illustrated(text)) for text in self.texts]

    def _illustrated(self, tokens):
        """With one more image, often where its hash lies across the end of a block."""
        rng = self.rng
        place = rng.choice([0, 13, 15, 28, len(tokens), rng.randint(0, len(tokens))])
        image = _DAMAGED if rng.random() < 0.02 else rng.choice(_PICTURES)
        return self.whole(tokens[:place], 100) + image.keys + [token for token in tokens[place:] if token >= 0]

    def whole(self, tokens, most):
        """An image that was cut short is filled up, or left out if it does not fit."""
        kept = []
        position = 0
        while position < len(tokens):
            piece = tokens[position : position + 1]
            if is_image_key(piece[0]):
                rest = pack(tokens[position:])
                piece = max([*_PICTURES, _DAMAGED], key=lambda each: common_length(pack(each.keys), rest)).keys
                position += common_length(pack(piece), rest) - 1
            if len(kept) + len(piece) > most:
                break
            kept += piece
            position += 1
        return kept

    def rewrite(self, kept, most):
        history = super().rewrite(kept, most)
        return self.whole(self._illustrated(history) if self.rng.random() < 0.5 else history, most)

    def send(self, prompt, *args, breakpoints=(), checkpoints=(), **kwargs):
        if not self.harness.grammars.stuck and self.rng.random() < 0.2 and any(map(is_image_key, prompt)):
            prompt = self._illustrated(prompt)
        prompt = self.whole(prompt, _MAX_PROMPT)
        breakpoints = [replace(point, position=min(point.position, len(prompt))) for point in breakpoints]
        checkpoints = [position for position in checkpoints if position < len(prompt)]
        return super().send(prompt, *args, breakpoints=breakpoints, checkpoints=checkpoints, **kwargs)

    def act(self):
        chance = self.rng.random()
        if chance < 0.1:
            self.harness.encode(fail=self.rng.random() < 0.03)
        elif chance < 0.105:
            self.texts[self.rng.randrange(3)] = self._illustrated(self.rng.choice(self.texts))
        else:
            super().act()

    def _forget_sources(self):
        super()._forget_sources()
        self.ordered = set()
        self.before_a_flush |= set(self.harness.unfinished)

    def _check_order(self, image, has_retracted):
        self.coverage.add("images encoded")
        outcome = next(each for each in self.harness.unfinished.values() if image in each.request.images)
        request = outcome.request
        self.ordered.add((request.tenant, request.namespace, image.digest))
        # A probe knows nothing of scores, of loads that were given up, or of a bill that is fixed already.
        is_plain = request.params.score_from is None and request.id not in self.impatient and not outcome.usage
        if is_plain and not has_retracted:
            hit = self.harness.scheduler.probe(request, self.harness.now).cached_tokens
            copies = [each for each in request.images if each.digest == image.digest]
            require(hit <= feature_places(copies[-1])[-1], ONLY_BEYOND_THE_HIT)

    def _check_event(self, outcome, event):
        request = outcome.request
        if isinstance(event, Admitted):
            for image in request.images:
                require(not image.start < outcome.cached < image.start + HASH_TOKENS, WHOLE_HASH)
                if outcome.cached <= feature_places(image)[-1] and request.id not in self.before_a_flush:
                    require((request.tenant, request.namespace, image.digest) in self.ordered, FEATURES_ARE_ITS_OWN)
        if isinstance(event, Finished) and "<block" in event.message:
            named = [image for image in request.images if event.message.startswith(image.name)]
            require(named and event.message.count("<block") == 1, OWN_BLOCK)
            if event.reason == "invalid":
                require(named[0].digest == _DAMAGED.digest and not outcome.usage, OWN_BLOCK)
        super()._check_event(outcome, event)
