"""The preprocessing of an exported CLIP or SigLIP model, set up so that other libraries prepare inputs as tern does.

A published model's own files often do not: SigLIP 2's tokenizer neither lower-cases nor knows its length, and
sentence-transformers pads a batch only to its longest text, which changes SigLIP's vectors.
"""

import json
from pathlib import Path
from typing import Any

from tern.backbones.pretrained import load_pretrained
from tern.backbones.tokenizer import BaseTokenizer
from tern.export.onnx_tokenizer import standalone_tokenizer

# NaFlex's processor overrides these settings of its image processor, unless the tokenizer's config repeats them.
_NAFLEX_SETTINGS = ("max_num_patches", "patch_size")


def plain_image_processor(pretrained: str) -> Any:
    """The pretrained model's image processor, which also takes grey and palette images."""
    from transformers import AutoImageProcessor  # slow to import

    return load_pretrained(AutoImageProcessor, pretrained, do_convert_rgb=True)


def plain_tokenizer(pretrained: str, tokenizer: BaseTokenizer, padded_length: int | None, image_processor: Any) -> Any:
    """transformers' tokenizer with the ids of tern's `tokenizer`. Its settings are also the processor's defaults.

    `padded_length` is the length to which the model needs every text padded, if there is one.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    settings: dict[str, Any] = {
        "model_max_length": tokenizer.max_tokens,
        "max_length": tokenizer.max_tokens,
        "truncation": True,
        "padding_side": "right",
        "split_special_tokens": True,  # a literal "<eos>" in a caption is ordinary text
    }
    if padded_length is None:
        settings |= {"padding": True, "model_input_names": ["input_ids", "attention_mask"]}
    else:  # such a model attends to its padding, so it must not be given a mask
        settings |= {"padding": "max_length", "model_input_names": ["input_ids"]}
    settings |= {name: getattr(image_processor, name) for name in _NAFLEX_SETTINGS if hasattr(image_processor, name)}

    standalone = standalone_tokenizer(tokenizer)
    if standalone is None:  # SigLIP 1's, which is written in Python
        return load_pretrained(AutoTokenizer, pretrained, do_lower_case=tokenizer.lower_case, **settings)
    # The model's own class would rebuild its normaliser on loading, and so lose the lower-casing. This one does not.
    special_tokens = load_pretrained(AutoTokenizer, pretrained).special_tokens_map
    return PreTrainedTokenizerFast(tokenizer_object=standalone, **special_tokens, **settings)


def write_sentence_transformers_files(folder: Path, padded_length: int | None) -> None:
    """Describe the model to sentence-transformers: the two towers, and then normalisation to unit length."""
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Normalize", "type": "sentence_transformers.models.Normalize"},
    ]
    transformer = {
        "modality_config": {
            "text": {"method": "get_text_features", "method_output_name": "pooler_output"},
            "image": {"method": "get_image_features", "method_output_name": "pooler_output"},
        },
        "module_output_name": "sentence_embedding",
        "processing_kwargs": {"text": {"padding": True if padded_length is None else "max_length"}},
    }
    for name, content in (("modules.json", modules), ("sentence_bert_config.json", transformer)):
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
