"""Where this process computes."""

import torch


def default_device() -> torch.device:
    """This rank's GPU if there is one, else the CPU."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
