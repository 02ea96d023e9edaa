"""A backbone family as a user would write one, with public names only. test_family.py copies it out of the repository.

Its models know three colours. A photo's embedding is its mean colour, and a text's is that of the colours it names.
"""

from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

from tern.parts import BackboneFamily, ImageBatch, Ragged, Tokenizer, TunableImageBackbone, TunableTextBackbone


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3, bias=False)

    def forward(self, states):
        return states + self.linear(states)


class Image(TunableImageBackbone):
    width, has_whole = 3, True

    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def preprocess(self, photo):
        return {"pixels": torch.from_numpy(np.array(photo.resize((2, 2))))}

    def embed(self, photos):
        return torch.stack([photo["pixels"] for photo in photos]).flatten(1, 2) / 255

    def blocks(self):
        return self.layers

    def pool_regions(self, states, photos):
        return ImageBatch(Ragged.of(states), whole=states.mean(1))


class Text(TunableTextBackbone):
    width = 3

    def __init__(self, name, depth):
        super().__init__()
        self.tokenizer = Tokenizer(name, max_tokens=32)
        self.colours = nn.Embedding(len(self.tokenizer), 3)
        self.layers = nn.ModuleList(Block() for _ in range(depth))
        self.register_buffer("scale", torch.ones(1))

    def embed(self, ids):
        return self.scale * self.colours(ids).cumsum(1)

    def blocks(self):
        return self.layers

    def project(self, states):
        return states


class Colours(BackboneFamily):
    def __init__(self, name, depth):
        super().__init__(name)
        self.depth = depth

    def embedding_width(self):
        return 3

    def image_backbone(self):
        return self.load("image", Image(self.depth))

    def text_backbone(self):
        return self.load("text", Text(self.name, self.depth))

    def load(self, half, backbone):
        weights = safetensors.torch.load_file(Path(self.name, "model.safetensors"))
        backbone.load_state_dict({name: weights[f"{half}.{name}"] for name in backbone.state_dict()})
        return backbone
