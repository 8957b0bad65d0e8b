"""Running a model without training it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(model: nn.Module, *, grad: bool = False) -> Iterator[None]:
    """No dropout, no noise and by default no gradients. Then each module is in its mode again."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.set_grad_enabled(grad):
            yield
    finally:
        for module in training:
            module.training = True
