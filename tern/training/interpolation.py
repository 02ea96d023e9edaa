"""Keeps what the pretrained model knew: weights part of the way back to it are candidates for the best (WiSE-FT)."""

from typing import Any

import pytorch_lightning as pl
import torch

from tern.training.best_weights import BestWeights


class Interpolation(pl.Callback):
    """It goes before `Checkpoints`, whose last checkpoint must know the outcome, and leaves the weights as it found
    them, so that the run can go on."""

    def __init__(self, best: BestWeights) -> None:
        self.best, self.module = best, best.module

    @torch.no_grad()
    def on_train_end(self, *_: Any) -> None:
        module, model, shares = self.module, self.module.model, self.module.settings.validation.shares
        if not shares or not module.validated:
            return
        pretrained = model.architecture.pretrained_weights(model)
        trained = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        before = self.best.merit(module.metrics)
        for share in sorted(shares, reverse=True):
            mixed = {name: own.to(trained[name]).lerp(trained[name], share) for name, own in pretrained.items()}
            model.load_state_dict(trained | mixed)
            metrics = module.validate_again()
            self.best.consider(metrics, f"With {share:.0%} of the change from the pretrained weights", share)
            if self.best.merit(metrics) < before > self.best.merit(self.best.start):
                break  # past the peak
            before = self.best.merit(metrics)
        model.load_state_dict(trained)
