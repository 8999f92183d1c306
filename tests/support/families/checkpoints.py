"""Has `transformers` write a case's checkpoint, and load it again as the oracle."""

import json

from tests.support.families.configs import without
from tests.support.models import write_tokenizer


def _auto_class(config):
    import transformers

    return transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM


def write_case(folder, case):
    """Write weights with no norm or bias at its neutral value, a config and a tokenizer. Returns the folder."""
    import torch
    from transformers import AutoConfig

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(without(case, "quantization_config").config))
    config = AutoConfig.from_pretrained(folder)
    if config.model_type == "mistral3" and not case.as_saved:
        config.tie_word_embeddings = False  # Mistral Small stores a head of its own, though its config does not say so
    model = _auto_class(case.config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_random_values(config.model_type, name, tensor, torch.randn(tensor.shape, generator=generator)))
    model.save_pretrained(folder, save_original_format=not case.as_saved, max_shard_size="600KB")
    if "quantization_config" in case.config:
        change_tensors(folder, lambda tensors: _random_mxfp4(tensors, generator))
    if not case.as_saved:
        (folder / "config.json").write_text(json.dumps(case.config))
    write_tokenizer(folder)
    return folder


def _random_values(model_type, name, initial, noise):
    import torch

    if name.endswith("A_log"):  # from heads that forget at once to heads that remember the whole prompt
        return torch.linspace(1, -5, len(noise)) + 0.2 * noise
    if name.endswith("sinks"):  # as large as the best scores
        return 3 + 2 * noise
    if name.endswith("_proj_bias"):
        return 0.2 * noise
    if noise.ndim > 1:  # large enough to give peaked attention, so that the output depends on the context
        return noise * 1.5 / noise.shape[-1] ** 0.5
    if name.endswith("router.scale"):  # the router divides by the root of this length
        return (1 + 0.2 * noise) * len(noise) ** 0.5
    if model_type.startswith("gemma4") and name.endswith("q_norm.weight"):  # nothing else scales its scores
        return (1 + 0.2 * noise) * 2 / len(noise) ** 0.5
    is_factor = "norm" in name or name.endswith(("layer_scalar", "per_expert_scale"))
    return 0.2 * noise + (initial.mean().round() if is_factor else 0)  # some norms add 1 to their weights


def _random_mxfp4(tensors, generator):
    """Blocks and scales in the place of the experts' matrices."""
    import torch

    changes = {}
    for name, tensor in tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            count, depth, width = tensor.shape
            shape = count, width, depth // 32
            changes[name] = None
            changes[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            changes[f"{name}_scales"] = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
    return changes


def read_tensors(folder):
    from safetensors.torch import load_file

    return {
        name: tensor.clone()
        for path in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(path).items()
    }


def change_tensors(folder, change):
    """Rewrite the checkpoint as one file. `change` maps its tensors to those to add, or with None to remove."""
    from safetensors.torch import save_file

    tensors = read_tensors(folder)
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    tensors |= change(tensors)
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def load_oracle(folder):
    import torch

    config = json.loads((folder / "config.json").read_text())
    if config.pop("quantization_config", None):
        return _unpacked_oracle(config, read_tensors(folder))
    return _auto_class(config).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def _unpacked_oracle(config, tensors):
    """`from_pretrained` needs more packages for MXFP4, but its unpacking can be called alone."""
    import torch
    from transformers import AutoConfig
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))
    settings = AutoConfig.for_model(**config)
    model = _auto_class(config).from_config(settings, dtype=torch.float32, experts_implementation="eager")
    model.load_state_dict(tensors)
    return model.eval()
