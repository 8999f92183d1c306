"""The life of a core on its socket: wait for `Start`, build the parts, and run the step loop until the front leaves."""

import logging
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from radix.cache import set_listener
from runtime import wire
from runtime.checkpoint.hub import find_tokenizer
from runtime.config import Config
from runtime.core.commands import reply
from runtime.core.kv_events import open_publisher
from runtime.core.loop import StepLoop
from runtime.encoder.handle import Encoder
from runtime.errors import ConfigError
from runtime.images.sight import Blindness, find_sight
from runtime.scheduling.scheduler import Scheduler
from runtime.scheduling.step import Runner
from runtime.storage.copier import Copier

log = logging.getLogger("radixserve")


def serve(
    connection: socket.socket,
    load: Callable[[Config, Path, Callable[[], object]], Runner],
    on_ready: Callable[[], None] = lambda: None,
    roll_call: Callable[[], None] = lambda: None,
) -> None:
    """`load` takes the arguments of `load_runner`."""
    channel = wire.Channel(connection, wire.Command)
    with connection, suppress(ConnectionError), ExitStack() as cleanup:
        start = channel.receive()
        if start is None:
            return
        assert isinstance(start, wire.Start)
        config = start.config
        folder = Path(start.folder)
        try:
            tokenizer_folder = folder if config.tokenizer_path is None else find_tokenizer(config.tokenizer_path)
            publisher = open_publisher(config.kv_events_config, start.replica)
            if publisher:
                cleanup.callback(publisher.close)
            copier = cleanup.enter_context(closing(Copier(config, folder)))
            encoder = _start_encoder(config, folder, cleanup, is_first=start.replica == 0)
            runner = load(config, folder, encoder.wait_until_loaded if encoder else lambda: None)
            info = runner.info
            if encoder:
                info = replace(info, arithmetic=f"{info.arithmetic}, images {encoder.wait_until_loaded()}")
            tiers, stored = copier.open(runner, info)
            scheduler = Scheduler(config, info.limits, start.quotas, tiers)
        except ConfigError as error:
            reply(channel, error=str(error))
            return
        if stored:
            scheduler.tiers.restore("disk", stored, time.monotonic())
        del stored  # it lists every file of the cache folder, and this function runs for the server's whole life

        set_listener(scheduler.cache, publisher)
        loop = StepLoop(channel, scheduler, runner, copier, encoder, publisher, folder, tokenizer_folder, roll_call)
        cleanup.callback(loop.stop)
        on_ready()
        reply(channel, wire.Ready(info, scheduler.contract.budget_tokens))
        loop.run()


def _start_encoder(config: Config, folder: Path, cleanup: ExitStack, *, is_first: bool) -> Encoder | None:
    """None for a model that sees no images. The first replica says which it is, for all of them."""
    sight = find_sight(config, folder)
    if isinstance(sight, Blindness):
        if is_first and sight.reason:
            log.info("images are not seen: %s", sight.reason)
        return None
    if is_first:
        log.info("images are seen; --language-model-only would save their encoder's memory")
    return cleanup.enter_context(closing(Encoder(config, folder, sight)))


def core_around(runner: Runner) -> Callable[[socket.socket], None]:
    """A core for a runner that exists already. Tests and benchmarks have the front run it in a thread."""
    return partial(serve, load=lambda *_: runner)
