"""The fleet of a local `--dp-size`: each replica is a core process of the front, which replaces it if it is lost."""

import asyncio
import dataclasses
import subprocess
import sys
from contextlib import suppress

from runtime.config import Config
from runtime.errors import ConfigError
from runtime.execution.machine import usable_cores
from runtime.front.concurrency import first_of
from runtime.front.fleet import Fleet
from runtime.front.link import Link
from runtime.wire.process import sighup_blocked

_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 30.0


class LocalFleet(Fleet):
    _shares: list[Config]  # by replica
    _patient = True

    async def close(self, *, patient: bool = True) -> None:
        """Each replica's task closes its own link, because it alone knows whether the link is connected yet."""
        self._patient = patient
        self.stopped.set()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _recruit(self) -> None:
        config = self._start.config
        may_use_cards = config.device == "auto" or config.device.startswith("cuda")
        num_cards = await asyncio.to_thread(count_cards) if may_use_cards else 0
        self._shares = share_machine(config, usable_cores(), num_cards)
        for number in range(config.dp_size):
            self._run_task(self._keep_running(number))

    def _config_of(self, number: int) -> Config:
        share = self._shares[number]
        config = dataclasses.replace(super()._config_of(number), device=share.device, threads=share.threads)
        if not self._context_length or share.device != "cpu":
            return config
        # This is a replacement. The others' pools have filled since the start, so the memory that is free now would
        # give it too small a pool. It takes the sizes that were found at the start.
        limits = self._ready.result().info.limits
        return dataclasses.replace(config, max_total_tokens=limits.capacity, context_length=limits.context_length)

    async def _keep_running(self, number: int) -> None:
        """Run one core after another under this number. While they fail to start, wait longer between them."""
        retry_s = _FIRST_RETRY_S
        while not self.stopped.is_set():
            link = self.add_link(number)
            await link.open(has_ranks=self._start.config.num_ranks > 1)
            try:
                has_served = await first_of(self._serve(number, link), self.stopped.wait())
            finally:
                # This waits for the process to end, so its successor finds the folder, the port and the card free.
                await link.close(patient=self._patient)
            if has_served:
                retry_s = _FIRST_RETRY_S
                continue
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopped.wait(), retry_s)
            retry_s = min(2 * retry_s, _LONGEST_RETRY_S)

    async def _serve(self, number: int, link: Link) -> bool:
        """Use a core until it is lost. Returns False if it never came up."""
        came_up = await self.bring_up(number, link, self._start.folder)
        await link.stopped.wait()
        return came_up


def count_cards() -> int:
    """Ask torch how many CUDA cards it can use. It runs in a process of its own, as the front never imports it."""
    script = "import torch; print(torch.cuda.device_count())"
    with sighup_blocked():
        probe = subprocess.run([sys.executable, "-P", "-c", script], stdin=subprocess.DEVNULL, capture_output=True)
    if probe.returncode:
        return 0  # the cores will meet the same failure, and report it
    return int(probe.stdout.split()[-1])


def share_machine(config: Config, num_cores: int, num_cards: int) -> list[Config]:
    """The settings of each replica: a card for each of its ranks, or else an equal share of the CPU's cores."""
    kind, _, index = config.device.partition(":")
    if kind == "auto":
        kind = "cuda" if num_cards else "cpu"
    if kind != "cuda":
        device = "cpu" if config.device == "auto" else config.device
        threads = config.threads or max(num_cores // config.dp_size, 1)
        return [dataclasses.replace(config, device=device, threads=threads)] * config.dp_size

    if index and not index.isdecimal():
        raise ConfigError(f"--device {config.device} is no card; use cuda, or cuda:N for the first of the cards")
    first = int(index or 0)
    end = first + config.dp_size * config.num_ranks
    if end > num_cards:
        place = f" from cuda:{first} on" if first else ""
        raise ConfigError(
            f"--dp-size {config.dp_size} needs {end - first} GPUs{place}, but there are {num_cards}; "
            "lower it, or use --device cpu"
        )
    # A replica with several ranks takes the named card and those after it.
    return [dataclasses.replace(config, device=f"cuda:{card}") for card in range(first, end, config.num_ranks)]
