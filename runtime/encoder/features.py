"""From an image's file to its features. Each image is encoded alone, so its bits depend on no other."""

from pathlib import Path

import PIL.Image
import torch
import transformers
from torch import Tensor

from runtime.config import Config
from runtime.encoder.messages import Load
from runtime.encoder.weights import load_tower
from runtime.errors import ConfigError, EngineError
from runtime.execution.machine import usable_cores
from runtime.execution.placement import choose_device
from runtime.execution.sizing import choose_dtype
from runtime.images.pixels import decode
from runtime.model.config import ModelConfig
from runtime.scheduling.request import PromptImage

_LARGEST_SIDE = 4096  # with its published settings, no processor keeps more pixels than such a square has


class FeatureMaker:
    def __init__(self, load: Load) -> None:
        config, folder = load.config, Path(load.folder)
        self._device = choose_device(config.device)
        self._dtype = _choose_dtype(config, folder, self._device)
        torch.set_num_threads(config.threads or usable_cores())
        self._processor = getattr(transformers, load.processor_class)(**load.processor_settings)
        self._tower = load_tower(folder, self._device, self._dtype, is_dummy=config.load_format == "dummy")
        if self._device.type == "cuda":
            self._take_working_memory()

    @property
    def arithmetic(self) -> str:
        """What decides a feature's last bits, apart from the card or the processor, which the back end names."""
        words = [f"{library.__name__}-{library.__version__}" for library in (torch, transformers, PIL)]
        words.append(str(self._dtype).removeprefix("torch."))
        if self._device.type == "cpu":  # BLAS cuts up its sums by the number of threads
            words.append(f"{torch.get_num_threads()} threads")
        return " ".join(words)

    def encode(self, image: PromptImage) -> bytes:
        """Raises `InvalidRequestError` for a damaged file, and `EngineError` for features that cannot be used."""
        features = self._features(decode(image.data, image.name))
        if len(features) != image.num_features:
            raise EngineError(
                f"it gave {len(features)} features, but its prompt has room for {image.num_features}; "
                f"this is a bug, so please report it with the version of transformers, {transformers.__version__}"
            )
        if not features.isfinite().all():
            fix = "pass --dtype bfloat16" if self._dtype == torch.float16 else "check the model's files"
            raise EngineError(f"its features are not finite; {fix}")
        return features.numpy().tobytes()

    @torch.inference_mode()
    def _features(self, picture: PIL.Image.Image) -> Tensor:
        processed = self._processor([picture], return_tensors="pt")
        inputs = {name: value.to(self._device) for name, value in processed.items()}
        return self._tower(inputs).to("cpu", torch.float32)

    def _take_working_memory(self) -> None:
        """Torch keeps the memory that the largest image took, so the KV pool, which is sized later, cannot take it."""
        try:
            self._features(PIL.Image.new("RGB", (_LARGEST_SIDE, _LARGEST_SIDE)))
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{self._device} has too little memory for the largest image, which --mm-processor-kwargs can shrink"
            ) from None


def _choose_dtype(config: Config, folder: Path, device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    model = ModelConfig.load(folder)
    name = choose_dtype(config, model, model.dtype, device.type)
    if name == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float32
    return getattr(torch, name)
