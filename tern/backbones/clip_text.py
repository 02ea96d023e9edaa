"""The text half of a CLIP or SigLIP model, whose outputs lie in the space of its images."""

import pickle
from pathlib import Path
from zipfile import is_zipfile

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from tern.backbones.frozen import fingerprint, leave_out_frozen, recognise_by
from tern.backbones.kept_tokenizer import open_tokenizer
from tern.backbones.pretrained import dual_encoder_config, kept_about, load_pretrained
from tern.backbones.text import TextBackbone
from tern.backbones.text_transformer import TextTransformer
from tern.backbones.weights import transformers_weights
from tern.data.ragged import Ragged
from tern.errors import TernError
from tern.runtime.kept import Facts


class ClipText(TextBackbone):
    """`name` is a hub name or a folder. It never uses dropout, which these models were not trained with.

    A run saves only the weights that trained, and a `fingerprint` of both halves by which to recognise the rest.
    """

    cache_label = "TextTower"  # existing caches are filed under it

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name, config = name, dual_encoder_config(name)
        self.is_clip, sizes = config["model_type"] == "clip", config["text_config"]
        # SigLIP was trained on lower-case text, which its tokenizer does not always see to.
        self.tokenizer = open_tokenizer(name, sizes["max_position_embeddings"], lower_case=True)
        recognise_by(self, name, _fingerprint_of_both(name))
        with torch.device("meta"):
            self.model = TextTransformer(sizes, self.is_clip)
            self.projection = (
                nn.Linear(sizes["hidden_size"], config["projection_dim"], False) if self.is_clip else self.model.head
            )
        _load_weights(name, {"text_model": self.model} | ({"text_projection": self.projection} if self.is_clip else {}))
        self.width, self.frozen = self.projection.out_features, True
        leave_out_frozen(self.requires_grad_(False).train(False))

    def train(self, mode: bool = True) -> "ClipText":
        return super().train(False)

    def padded(self, ids: Ragged) -> Tensor:
        """[texts, length]: the ids as the network takes them."""
        padded, pad_id = ids.padded(), self.tokenizer.pad_id
        # SigLIP attends to its padding and pools the last position, so it needs the length it was trained at.
        # CLIP looks only backwards, so padding changes nothing.
        missing = 0 if self.is_clip else self.tokenizer.max_tokens - padded.shape[1]
        return F.pad(padded.masked_fill(~ids.padding.mask, pad_id), (0, missing), value=pad_id)

    def forward(self, ids: Ragged) -> Ragged:
        """[tokens] ids -> [tokens, width] states. The last token of each text holds the whole text's vector."""
        outputs = self.model(self.padded(ids))
        states = ids.with_padded(outputs[:, : ids.padding.mask.shape[1]])
        return (states if self.is_clip else states.with_last(outputs[:, -1])).map(self.projection)


def _fingerprint_of_both(name: str) -> bytes:
    def read() -> Facts:
        from transformers import AutoModel

        both = load_pretrained(AutoModel, name, dtype=torch.float32)
        return {"fingerprint": fingerprint(both, type(both).__name__).hex()}

    patterns = ("config.json", "model*.safetensors", "pytorch_model*.bin")
    return bytes.fromhex(kept_about(name, "fingerprint", patterns, read)["fingerprint"])


def _load_weights(name: str, parts: dict[str, nn.Module]) -> None:
    """The files are mapped, so the image half and the embeddings of unused tokens are never read."""
    files = transformers_weights(name)
    try:
        saved = {key: weight for file in files for key, weight in _mapped(file).items()}
        whole = nn.ModuleDict(parts)
        whole.load_state_dict({key: saved[key].float() for key in whole.state_dict()}, assign=True)
    except (OSError, KeyError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
        cause = f"It has no {error}" if isinstance(error, KeyError) else str(error).splitlines()[-1].strip(" .\t")
        raise TernError(f"Cannot load the model {name!r}: {cause}. Give one with both its towers whole.") from error


def _mapped(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    return torch.load(file, map_location="cpu", weights_only=True, mmap=is_zipfile(file))
