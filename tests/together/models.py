"""The tiny model of each case. A kind has several families, and they take turns over the weight formats."""

import shutil

from gguf import GGMLQuantizationType as Type

from tests.support import gguf_files
from tests.support.families import CASES, QWEN3_5, changed, write_case
from tests.support.formats import quantize_as
from tests.support.vision import write_vision_case
from tests.together.matrix import VALUES

# Half of each width is a whole number of quantization groups, so that two ranks can share it.
_EXPERTS = {"moe_intermediate_size": 64}
_TEXT_FAMILIES = {
    "llama": changed(CASES["llama"], head_dim=32, rope_scaling=None),
    "qwen3": CASES["qwen3-yarn"],
    "qwen3_moe": changed(CASES["qwen3_moe"], **_EXPERTS),
    "mixtral": CASES["mixtral"],
    "qwen3_5_text": QWEN3_5,
    "qwen3_next": changed(CASES["qwen3_next"], **_EXPERTS, shared_expert_intermediate_size=64),
    "gemma3_text": CASES["gemma3_text"],
    "gemma4_text": CASES["gemma4_text"],
    "gpt_oss": CASES["gpt_oss-mxfp4"],
}
# The first of each kind of text model is one that `gguf_files` can convert.
_FAMILIES = {
    "dense": ("llama", "qwen3"),
    "experts": ("qwen3_moe", "mixtral"),
    "recurrent": ("qwen3_5_text", "qwen3_next"),
    "window": ("gemma3_text", "gemma4_text"),
    "vision": ("smolvlm", "gemma3", "qwen3_5", "gemma4"),
}
_STORED_FORMATS = {
    "fp8": "fp8-block",
    "compressed": "w4a16",
    "awq": "awq",
    "gptq": "gptq",
    "mxfp4": "mxfp4",
    "nvfp4": "modelopt-nvfp4",
}


class Models:
    """Writes each family once, into `root`."""

    def __init__(self, root):
        self._root = root

    def plain(self, family):
        folder = self._root / family
        if folder.exists():
            return folder
        if family in _TEXT_FAMILIES:
            return write_case(folder, _TEXT_FAMILIES[family])
        return write_vision_case(folder, family)

    def of(self, case, scratch):
        """The folder to serve. What only this case needs goes into `scratch`."""
        choices = _FAMILIES[case.kind]
        if case.weights == "gguf":
            return gguf_files.derived(write_gguf(self.plain(choices[0]), scratch / "model.gguf"))
        if (case.kind, case.weights) == ("window", "mxfp4"):
            return self.plain("gpt_oss")  # the family that is published in this format
        plain = self.plain(choices[VALUES.weights.index(case.weights) % len(choices)])
        if case.weights not in _STORED_FORMATS:
            return plain
        folder = shutil.copytree(plain, scratch / "model")
        quantize_as(folder, _STORED_FORMATS[case.weights])
        return folder


def write_gguf(folder, path):
    """As in a Q4_0 file, the embedding and the head have more bits than the layers."""
    metadata, tensors = gguf_files.convert(folder)
    types = {name: Type.Q4_0 if name.startswith("blk.") else Type.Q8_0 for name in gguf_files.mixed_types(tensors)}
    return gguf_files.write_gguf(path, metadata, tensors, types)
