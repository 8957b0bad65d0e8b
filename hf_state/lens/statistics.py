"""Statistics of data `[layers, texts, ...]`, averaged over layers, and their intervals."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

Statistic = Callable[[Tensor], Tensor]
RESAMPLES = 1000
AGREEMENT = 0.95  # that an early exit must keep


def bootstrap(statistic: Statistic, data: Tensor, seed: int) -> tuple[float, float, float]:
    """The value, and the ends of its 95% percentile interval when texts are resampled."""
    data, generator = data.cpu().float(), torch.Generator().manual_seed(seed)
    draws = torch.randint(data.shape[1], (RESAMPLES, data.shape[1]), generator=generator)
    values = torch.stack([statistic(data[:, texts]) for texts in draws])
    low, high = values.nanquantile(torch.tensor([0.025, 0.975])).tolist()
    return float(statistic(data)), low, high


def mean(data: Tensor) -> Tensor:
    """NaN marks a case that does not count."""
    return data.flatten(1).nanmean(dim=1).nanmean()


def root_mean(data: Tensor) -> Tensor:
    return data.flatten(1).mean(dim=1).clamp(min=0).sqrt().mean()


def gap(data: Tensor) -> Tensor:
    """Expected calibration error, from each text's share of accuracy less confidence, by bin."""
    return data.mean(dim=1).abs().sum(dim=-1).mean()


def pearson(pairs: Tensor) -> Tensor:
    pairs = pairs.flatten(1, -2)
    first, second = (pairs - pairs.mean(dim=1, keepdim=True)).unbind(-1)
    return F.cosine_similarity(first, second, dim=1).mean()


def spearman(pairs: Tensor) -> Tensor:
    """Ties, which resampling makes, share their mean rank."""
    values = pairs.flatten(1, -2).mT.contiguous()
    ordered = values.sort().values
    ranks = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return pearson(ranks.mT.float())


def early_exit(agrees: Tensor, sure: Tensor, saved: Tensor) -> dict[str, Tensor]:
    """How much depth a reading could skip, as data for `mean`.

    Args:
        agrees: `[layers, texts, T]`, whether the reading's top token is the model's.
        sure: Its probability. A token exits at the first layer where this passes a threshold: the
            lowest that keeps `AGREEMENT` on the even texts. The odd texts are reported.
        saved: `[layers]`, the share of the depth that lies after each.
    """
    agrees = F.pad(agrees.float(), (0, 0, 0, 0, 0, 1), value=1.0)
    sure, saved = F.pad(sure, (0, 0, 0, 0, 0, 1), value=torch.inf), F.pad(saved, (0, 1))
    settles = len(agrees) - agrees.flip(0).cumprod(dim=0).sum(dim=0).long()
    for threshold in [*torch.linspace(0, 1, 201).tolist(), 2.0]:
        exits = (sure >= threshold).byte().argmax(dim=0, keepdim=True)
        kept = agrees.gather(0, exits)
        if kept[:, ::2].mean() >= AGREEMENT:
            break
    return {
        "settled share": saved[settles][None],
        "skipped share": saved[exits][:, 1::2],
        "agreement": kept[:, 1::2],
    }
