import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tern


class Distil(nn.Module):
    def __init__(self, teacher: str, temperature: float = 0.05) -> None:
        super().__init__()
        self.teacher, self.temperature, file = teacher, temperature, np.load(teacher)
        self.images = dict(zip(file["image_ids"], torch.from_numpy(file["images"]), strict=True))
        self.captions = dict(zip(file["caption_ids"], torch.from_numpy(file["captions"]), strict=True))

    def forward(self, scores: Tensor, positives: Tensor, image_ids: list[str], caption_ids: list[str]) -> Tensor:
        """Each caption should rank the batch's images as the teacher does."""
        rows = [row for row, name in enumerate(caption_ids) if name]  # a hard negative has no id
        captions = torch.stack([self.captions[caption_ids[row]] for row in rows])
        images = torch.stack([self.images[name] for name in image_ids])
        target = (captions @ images.T / self.temperature).softmax(1).to(scores.device)
        return F.kl_div((scores[rows] / self.temperature).log_softmax(1), target, reduction="batchmean")


if __name__ == "__main__":
    store, out, teacher, *overrides = sys.argv[1:]
    print(tern.train(store, out, "model=tern", *overrides, loss=Distil(teacher)).metrics["rsum"])
