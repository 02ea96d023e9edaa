"""`model.distill`: teaches the single vectors to rank as the model's own score does."""

import torch.nn.functional as F
from torch import Tensor

_TEACHER_SHARPNESS, _STUDENT_SHARPNESS, _WEIGHT = 2.0, 15.0, 0.5


def distillation_loss(cosines: Tensor, scores: Tensor) -> Tensor:
    """The KL divergence between the softmaxes of each caption's `cosines` and `scores`, both [captions, images].

    The scores are standardised, since their scale grows with a caption's length.
    """
    spread = scores.std(1, correction=0, keepdim=True).clamp(min=1e-6)
    teacher = (_TEACHER_SHARPNESS * scores / spread).log_softmax(1)
    student = (_STUDENT_SHARPNESS * cosines).log_softmax(1)
    return _WEIGHT * F.kl_div(student, teacher, reduction="sum", log_target=True)
