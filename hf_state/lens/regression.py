"""Ridge regression in one streaming pass, with the ridge chosen by two-fold cross-validation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

RIDGES = torch.logspace(-5, 2, 15, dtype=torch.float64)  # times the mean eigenvalue


class Affine(NamedTuple):
    """`ā + G (y − ȳ)`, in float32."""

    weight: Tensor
    input_mean: Tensor
    output_mean: Tensor

    def __call__(self, y: Tensor) -> Tensor:
        weight, input_mean, output_mean = (part.to(y.device) for part in self)
        return F.linear(y.float() - input_mean, weight, output_mean).to(y.dtype)


class Ridge:
    """Sums of `[y; 1] [y; 1]ᵀ` and `[y; 1] aᵀ` for each fold.

    They are taken about the first batch's means, since a few channels of a residual stream have
    means that would swamp their variance in float32.
    """

    def __init__(self) -> None:
        self.count = 0

    def add(self, y: Tensor, a: Tensor, fold: Tensor) -> None:
        """Inputs `[N, D]`, outputs `[N, E]`, and which of the two folds `[N]` each goes to."""
        y, a = y.float(), a.float()
        if not self.count:
            self.origins = y.mean(dim=0), a.mean(dim=0)
            self.yy = y.new_zeros(2, y.shape[1] + 1, y.shape[1] + 1)
            self.ya = y.new_zeros(2, y.shape[1] + 1, a.shape[1])
        y, a = F.pad(y - self.origins[0], (0, 1), value=1.0), a - self.origins[1]
        for index, rows in enumerate((fold, ~fold)):
            self.yy[index].addmm_(y[rows].T, y[rows])
            self.ya[index].addmm_(y[rows].T, a[rows])
        self.count += len(y)

    def solve(self) -> Affine:
        yy, ya = self.yy.cpu().double(), self.ya.cpu().double()
        if not (yy.isfinite().all() and ya.isfinite().all()):
            raise ValueError("The model's states are not finite on this text; try float32.")
        errors = _errors(yy[0], ya[0], yy[1], ya[1]) + _errors(yy[1], ya[1], yy[0], ya[0])
        means = _means(yy.sum(dim=0), ya.sum(dim=0))
        covariance, cross = _about(yy.sum(dim=0), ya.sum(dim=0), *means)
        # All the data need half the relative ridge that half of them did.
        ridge = RIDGES[errors.argmin()] / 2 * _scale(covariance)
        weight = torch.linalg.solve(covariance + ridge * torch.eye(len(covariance)), cross).T
        y, a = (start + mean.to(start) for start, mean in zip(self.origins, means, strict=True))
        return Affine(weight.to(y).contiguous(), y, a)


def _errors(yy: Tensor, ya: Tensor, held_yy: Tensor, held_ya: Tensor) -> Tensor:
    """The squared error on the held-out fold at each ridge, up to a constant."""
    means = _means(yy, ya)
    covariance, cross = _about(yy, ya, *means)
    held_covariance, held_cross = _about(held_yy, held_ya, *means)
    values, vectors = torch.linalg.eigh(covariance)
    shrink = 1 / (values.clamp(min=0) + RIDGES[:, None] * _scale(covariance))
    fitted = vectors.T @ cross
    square = (vectors.T @ held_covariance @ vectors) * (fitted @ fitted.T)
    linear = (fitted * (vectors.T @ held_cross)).sum(dim=1)
    return ((shrink @ square) * shrink).sum(dim=1) - 2 * shrink @ linear


def _means(yy: Tensor, ya: Tensor) -> tuple[Tensor, Tensor]:
    count = yy[-1, -1].clamp(min=1)
    return yy[-1, :-1] / count, ya[-1] / count


def _about(yy: Tensor, ya: Tensor, y: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of products about the points `y` and `a`."""
    count, sum_y, sum_a = yy[-1, -1], yy[-1, :-1], ya[-1]
    return (
        yy[:-1, :-1] - y.outer(sum_y) - (sum_y - count * y).outer(y),
        ya[:-1] - y.outer(sum_a) - (sum_y - count * y).outer(a),
    )


def _scale(covariance: Tensor) -> Tensor:
    return covariance.diagonal().mean().clamp(min=1e-12)
