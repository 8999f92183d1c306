"""SmolVLM2, which is SmolVLM under another name."""

from runtime.model.families import idefics3

ARCHITECTURE = "SmolVLMForConditionalGeneration"
DEFAULTS = idefics3.DEFAULTS
describe = idefics3.describe
