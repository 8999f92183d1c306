"""A tiny checkpoint for each family that sees images, and what `transformers` computes with it.

    folder = write_vision_case(tmp_path, "gemma3")
    oracle = VisionOracle(folder)
    ids = oracle.input_ids(f"Look: {oracle.placeholder} What is it?", [picture])
    expected = oracle.logprobs(ids, [picture])

The control strings and the keys of the processors' files are the published ones. The chat templates are our own.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace

from tokenizers import AddedToken, Tokenizer

from tests.support import families
from tests.support.families import Case, changed
from tests.support.models import VOCAB_SIZE as TEXT_VOCAB_SIZE

VOCAB_SIZE = 576  # the tokenizer of the text models, then a family's control strings, then a few unused ids


@dataclass(frozen=True)
class Family:
    controls: tuple[str, ...]
    named: dict  # the keys of tokenizer_config.json that name control strings
    placeholder: str  # what the template writes for an image
    feature: str  # the control string in whose place the model gets a feature
    template: str
    files: dict  # the processor's, by name
    image_processor: str  # the class in `transformers`

    def id(self, control):
        return TEXT_VOCAB_SIZE + self.controls.index(control)


@dataclass(frozen=True)
class VisionCase:
    family: Family
    case: Case


def _content_macro(placeholder):
    return (
        "{% macro show(content) %}{% if content is string %}{{ content }}{% elif content %}{% for part in content %}"
        "{% if part['type'] == 'image' %}" + placeholder + "{% elif part['type'] == 'text' %}{{ part['text'] }}"
        "{% endif %}{% endfor %}{% endif %}{% endmacro %}"
    )


def _turns_template(placeholder, start, end, assistant="assistant", first=""):
    """Turns between two control strings. Tools are called in JSON, and their results come back in a user's turn."""
    return (
        _content_macro(placeholder) + first + "{% if tools %}" + start + "system\nTools:"
        "{% for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}" + end + "{{ '\n' }}{% endif %}"
        "{% for message in messages %}" + start + "{% if message['role'] == 'tool' %}"
        "{{ 'user\n<tool_response>\n' + show(message['content']) + '\n</tool_response>' }}{% else %}"
        "{{ ('" + assistant + "' if message['role'] == 'assistant' else message['role']) + '\n' }}"
        "{{ show(message['content']) }}{% for call in message['tool_calls'] or [] %}"
        "{{ '<tool_call>\n{\"name\": \"' + call['function']['name'] + '\", \"arguments\": ' }}"
        "{{ call['function']['arguments'] | tojson }}{{ '}\n</tool_call>' }}{% endfor %}"
        "{% endif %}" + end + "{{ '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}" + start + "{{ '" + assistant + "\n' }}{% endif %}"
    )


_HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
_STEPS = {"do_normalize": True, "do_rescale": True, "do_resize": True, "rescale_factor": 1 / 255}


def _tiled(name):
    """Tiles of 16 pixels and 4 features: up to 3 by 3 of them, and one for the whole picture."""
    tags = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    template = (
        _content_macro("<image>") + "<|im_start|>{% for message in messages %}"
        "{{ message['role'] | capitalize + ': ' + show(message['content']) + '<end_of_utterance>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    settings = _STEPS | _HALVES | {"do_convert_rgb": True, "do_image_splitting": True, "do_pad": True, "resample": 1}
    settings |= {"max_image_size": {"longest_edge": 16}, "size": {"longest_edge": 48}}
    processor = {"processor_class": f"{name}Processor"}
    return Family(
        controls=("<global-img>", *tags, "<fake_token_around_image>", "<image>", "<end_of_utterance>"),
        named={"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>"},
        placeholder="<image>",
        feature="<image>",
        template=template,
        files={
            "preprocessor_config.json": settings | processor | {"image_processor_type": f"{name}ImageProcessor"},
            "processor_config.json": processor | {"image_seq_len": 4},
        },
        image_processor=f"{name}ImageProcessorPil",
    )


IDEFICS3 = _tiled("Idefics3")
SMOLVLM = _tiled("SmolVLM")
_QWEN_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN = Family(  # a feature for each 8 by 8 pixels: from 4 to 48 of them
    controls=("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"),
    named={"bos_token": None, "eos_token": "<|im_end|>"},
    placeholder=_QWEN_PLACEHOLDER,
    feature="<|image_pad|>",
    template=_turns_template(_QWEN_PLACEHOLDER, "<|im_start|>", "<|im_end|>"),
    files={
        "preprocessor_config.json": {
            "size": {"longest_edge": 48 * 64, "shortest_edge": 4 * 64},
            "patch_size": 4,
            "temporal_patch_size": 2,
            "merge_size": 2,
            **_HALVES,
            "processor_class": "Qwen3VLProcessor",
            "image_processor_type": "Qwen2VLImageProcessorFast",
        }
    },
    image_processor="Qwen2VLImageProcessorPil",
)


def _gemma(name, controls, placeholder, files):
    bos, turn_start, turn_end, image_start, image_end, feature, *_ = controls
    of_images = {"boi_token": image_start, "eoi_token": image_end, "image_token": feature}
    named = {"bos_token": bos, "eos_token": turn_end} | of_images
    template = _turns_template(placeholder, turn_start, turn_end, "model", "{{ bos_token }}")
    return Family(controls, named, placeholder, feature, template, files, f"{name}ImageProcessorPil")


GEMMA3 = _gemma(  # always 36 features, which is more than a window
    "Gemma3",
    controls=("<bos>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    placeholder="<start_of_image>",
    files={
        "preprocessor_config.json": {
            **_STEPS | _HALVES,
            "do_convert_rgb": None,
            "do_pan_and_scan": None,
            "image_processor_type": "Gemma3ImageProcessor",
            "image_seq_length": 36,
            "pan_and_scan_max_num_crops": None,
            "pan_and_scan_min_crop_size": None,
            "pan_and_scan_min_ratio_to_activate": None,
            "processor_class": "Gemma3Processor",
            "resample": 2,
            "size": {"height": 48, "width": 48},
        },
        "processor_config.json": {"image_seq_length": 36, "processor_class": "Gemma3Processor"},
    },
)
GEMMA4 = _gemma(  # up to 70 features, the fewest that its processor allows
    "Gemma4",
    controls=("<bos>", "<|turn>", "<turn|>", "<|image>", "<image|>", "<|image|>", "<|audio|>", "<|video|>"),
    placeholder="<|image|>",
    files={
        "processor_config.json": {
            "image_processor": {
                **_STEPS,
                "do_convert_rgb": True,
                "do_normalize": False,
                "image_mean": [0.0, 0.0, 0.0],
                "image_processor_type": "Gemma4ImageProcessor",
                "image_seq_length": 70,
                "image_std": [1.0, 1.0, 1.0],
                "max_soft_tokens": 70,
                "patch_size": 2,
                "pooling_kernel_size": 3,
                "resample": 3,
            },
            "image_seq_length": 70,
            "processor_class": "Gemma4Processor",
        }
    },
)

_TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def _text(case, family, **keys):
    eos = family.named["eos_token"]
    eos_id = family.id(eos) if eos in family.controls else case.config["eos_token_id"]
    return changed(case, vocab_size=VOCAB_SIZE, eos_token_id=eos_id, **keys)


def _tiled_case(family, model_type, name):
    config = {
        "model_type": model_type,
        "architectures": [f"{name}ForConditionalGeneration"],
        "image_token_id": family.id("<image>"),
        "pad_token_id": 0,
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "text_config": _text(families.LLAMA, family, head_dim=32).config,
        "vision_config": _TOWER | {"image_size": 16, "patch_size": 4},
    }
    return VisionCase(family, Case(config))


def _qwen_case(text, as_saved=False):
    # So slow a base that a wrong row or column shows in each of the three sections.
    rope = text.config["rope_parameters"] | {"rope_theta": 100.0}
    case = families.qwen3_5(_text(text, QWEN, rope_parameters=rope))
    vision = case.config["vision_config"] | {"depth": 2, "patch_size": 4, "num_position_embeddings": 16}
    vision |= {"spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3, "deepstack_visual_indexes": []}
    ids = {
        "image_token_id": QWEN.id("<|image_pad|>"),
        "video_token_id": QWEN.id("<|video_pad|>"),
        "vision_start_token_id": QWEN.id("<|vision_start|>"),
        "vision_end_token_id": QWEN.id("<|vision_end|>"),
    }
    return VisionCase(QWEN, changed(case, as_saved, vision_config=vision, **ids))


def _gemma3_case(as_saved=False):
    case = families.gemma(
        _text(families.GEMMA3, GEMMA3),
        as_saved,
        mm_tokens_per_image=36,
        boi_token_index=GEMMA3.id("<start_of_image>"),
        eoi_token_index=GEMMA3.id("<end_of_image>"),
        image_token_index=GEMMA3.id("<image_soft_token>"),
        vision_config=_TOWER
        | {"model_type": "siglip_vision_model", "image_size": 48, "patch_size": 4, "vision_use_head": False},
    )
    return VisionCase(GEMMA3, case)


def _gemma4_case(text, **vision_keys):
    vision = _TOWER | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "head_dim": 16}
    vision |= {"position_embedding_size": 256}
    if text is families.GEMMA4_UNIFIED:
        vision = {"mm_embed_dim": 32, "mm_posemb_size": 70, "output_proj_dims": 32}
    vision |= {"patch_size": 2, "pooling_kernel_size": 3}
    case = families.gemma(
        _text(text, GEMMA4, vocab_size_per_layer_input=VOCAB_SIZE),
        vision_soft_tokens_per_image=70,
        boi_token_id=GEMMA4.id("<|image>"),
        eoi_token_id=GEMMA4.id("<image|>"),
        image_token_id=GEMMA4.id("<|image|>"),
        audio_token_id=GEMMA4.id("<|audio|>"),
        video_token_id=GEMMA4.id("<|video|>"),
        vision_config=vision | vision_keys,
        audio_config=None,
    )
    return VisionCase(GEMMA4, case)


VISION_CASES = {
    "idefics3": _tiled_case(IDEFICS3, "idefics3", "Idefics3"),
    "smolvlm": _tiled_case(SMOLVLM, "smolvlm", "SmolVLM"),
    "qwen3_5": _qwen_case(families.QWEN3_5),
    "qwen3_5_moe": _qwen_case(families.QWEN3_5_MOE, as_saved=True),
    "gemma3": _gemma3_case(),
    "gemma3-saved": _gemma3_case(as_saved=True),
    "gemma4": _gemma4_case(families.GEMMA4, standardize=True),  # attention runs both ways inside an image
    "gemma4-causal": _gemma4_case(changed(families.GEMMA4, use_bidirectional_attention=None)),
    "gemma4-small": _gemma4_case(families.GEMMA4_SMALL, use_clipped_linears=True),  # per-layer inputs, shared KV
    "gemma4_unified": _gemma4_case(families.GEMMA4_UNIFIED),
}


def write_vision_case(folder, name):
    """Write weights, config, tokenizer, chat template and the processor's files. Returns the folder."""
    family, case = VISION_CASES[name].family, VISION_CASES[name].case
    families.write_case(folder, case)
    if case.config["vision_config"].get("use_clipped_linears"):
        families.change_tensors(folder, _clipping_bounds)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(control, special=True, normalized=False) for control in family.controls])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": family.template, **family.named}
    for file, content in (family.files | {"tokenizer_config.json": tokenizer_config}).items():
        (folder / file).write_text(json.dumps(content))
    return folder


def _clipping_bounds(tensors):
    """Bounds that clip a few values. Random ones would clip them all."""
    bounds = {"put_min": -2.5, "put_max": 2.5}
    return {name: tensor + bounds[name[-7:]] for name, tensor in tensors.items() if name[-7:] in bounds}


_FAMILIES = {each.case.config["model_type"]: each.family for each in VISION_CASES.values()}


class VisionOracle:
    """The whole model of `transformers`, in float32. The folder may also be that of a published checkpoint.

    Pictures are PIL images in RGB. `settings` go over those of the image processor.
    """

    def __init__(self, folder, **settings):
        import transformers

        self.folder = folder
        self.config = transformers.AutoConfig.from_pretrained(folder)
        self.family = _FAMILIES[self.config.model_type]
        self.placeholder = self.family.placeholder
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.feature_id = self.tokenizer.token_to_id(self.family.feature)
        if self.config.model_type == "gemma4_unified":  # its own processor needs torchvision, and joins patches
            settings |= {"patch_size": self.config.vision_config.model_patch_size, "pooling_kernel_size": 1}
        self.processor = getattr(transformers, self.family.image_processor).from_pretrained(folder, **settings)

    @cached_property
    def model(self):
        return families.load_oracle(self.folder)

    def expansion(self, picture):
        """The text that the model's processor puts in the place of `placeholder`. Gemma 3's has its margins."""
        import transformers

        # Most of these processors cannot be built without torchvision, so their method gets a stand-in for `self`.
        if self.family is GEMMA3:
            return f"\n\n<start_of_image>{self.family.feature * self.config.mm_tokens_per_image}<end_of_image>\n\n"
        if self.family is QWEN:
            stand_in = SimpleNamespace(image_processor=self.processor, image_token=self.family.feature)
            pads = transformers.Qwen3VLProcessor.replace_image_token(stand_in, self.processor([picture]), 0)
            return self.placeholder.replace(self.family.feature, pads)
        if self.family is GEMMA4:
            stand_in = SimpleNamespace(**GEMMA4.named)
            return transformers.Gemma4Processor.replace_image_token(stand_in, self.processor([picture]), 0)
        stand_in = SimpleNamespace(
            fake_image_token="<fake_token_around_image>",
            global_image_tag="<global-img>",
            image_token=self.family.feature,
            image_seq_len=json.loads((self.folder / "processor_config.json").read_text())["image_seq_len"],
        )
        tiles = self.processor([[picture]], return_row_col_info=True)
        return transformers.Idefics3Processor.replace_image_token(stand_in, tiles, 0)

    def input_ids(self, text, pictures):
        """The ids of a rendered prompt that has one `placeholder` for each picture."""
        first, *others = text.split(self.placeholder)
        expanded = first + "".join(self.expansion(each) + after for each, after in zip(pictures, others, strict=True))
        return self.tokenizer.encode(expanded, add_special_tokens=False).ids

    def grid(self, picture):
        """The rows and columns of a picture's features, for a model that places them by those. Otherwise None."""
        if self.family is not QWEN:
            return None
        _, rows, columns = self._pixels([picture])["image_grid_thw"][0].tolist()
        return rows // self.processor.merge_size, columns // self.processor.merge_size

    def features(self, picture):
        """Float32 [features, hidden size]: what takes the place of the feature tokens' embeddings, after any scale."""
        import torch

        with torch.inference_mode():
            (features,) = self.model.model.get_image_features(**self._pixels([picture]), return_dict=True).pooler_output
        return features

    def logprobs(self, ids, pictures):
        """Float64 [len(ids), vocabulary]. Row i is the distribution of the token after `ids[i]`."""
        import torch

        tokens = torch.tensor([ids])
        inputs = self._pixels(pictures) if pictures else {}
        if pictures and self.family in (QWEN, GEMMA3, GEMMA4):  # these decide the positions and the masks
            name = "token_type_ids" if self.family is GEMMA3 else "mm_token_type_ids"
            inputs[name] = (tokens == self.feature_id).long()
        if pictures and self.config.model_type == "gemma4_unified":
            # Its `forward` lets full layers see ahead too. Google's code does not, nor do the masks for `generate`.
            states = torch.empty(1, len(ids), 0)
            inputs["attention_mask"] = self.model.create_masks_for_generate(
                self.model.config, states, None, None, None, inputs["mm_token_type_ids"]
            )
        if self.family is QWEN:
            self.model.model.rope_deltas = None  # it keeps those of the last call
        with torch.inference_mode():
            return self.model(input_ids=tokens, use_cache=False, **inputs).logits[0].double().log_softmax(1)

    def _pixels(self, pictures):
        outputs = self.processor([list(pictures)], return_tensors="pt")
        return {name: value for name, value in outputs.items() if not name.startswith("num_")}
