"""The architectures that can generate, as the auto mappings list them."""

from dataclasses import dataclass

from transformers.models.auto import modeling_auto


CLASS_NAMES_BY_KIND = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}


@dataclass(frozen=True)
class Entry:
    kind: str
    model_type: str
    class_name: str

    @property
    def name(self) -> str:
        return f"{self.kind}/{self.model_type}"


def entries() -> list[Entry]:
    return [
        Entry(kind, model_type, class_name)
        for kind, class_names in CLASS_NAMES_BY_KIND.items()
        for model_type, class_name in class_names.items()
    ]
