"""The text model inside Mistral Small 3 and Ministral 3. Their image encoder is not loaded."""

from runtime.checkpoint.keys import Keys
from runtime.model.decoder import Decoder
from runtime.model.families import standard

ARCHITECTURE = "Mistral3ForConditionalGeneration"
DEFAULTS: dict[str, object] = {}

_VISION_TENSORS = r"^(model\.)?(vision_tower|multi_modal_projector)\."
_VISION_KEYS = (
    "image_token_index",
    "multimodal_projector_bias",
    "projector_hidden_act",
    "spatial_merge_size",
    "vision_feature_layer",
)


def describe(keys: Keys) -> Decoder:
    text = keys.section("text_config")
    text_type = text.get("model_type", str, "mistral")
    if text_type not in ("mistral", "ministral", "ministral3"):
        raise text.refusal("model_type")
    keys.pass_over(*_VISION_KEYS)
    decoder = standard.unwrap(keys, text_type)
    # `transformers` ties by default, unless a head is stored. Mistral Small states nothing, and does store one.
    tied = keys.get("tie_word_embeddings", bool, decoder.vocabulary.tied or None)
    return decoder.with_vocabulary(tied=tied).renaming(*standard.UNWRAPPED_NAMES).skipping(_VISION_TENSORS)
