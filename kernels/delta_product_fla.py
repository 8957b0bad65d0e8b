"""DeltaProduct through flash-linear-attention's Triton kernels, which need half precision."""

import torch
from torch import Tensor
from torch.nn import functional as F

from hf_state.kernels.dispatch import installed

# flash-linear-attention's own layers change from the recurrent to the chunked kernel here.
RECURRENT_TOKENS = 64
WIDEST_KEY = 256
MOST_HEADS = 65_535  # `B * H` is the second axis of their grids


def obstacle(k: Tensor, v: Tensor, erase: bool) -> str | None:
    """Why these kernels cannot take the inputs, if they cannot."""
    if v.dtype not in (torch.float16, torch.bfloat16):
        return f"needs `v` in half precision, not {v.dtype}"
    if not erase:
        return "cannot drop the erase term"
    if k.shape[-1] > WIDEST_KEY:
        return f"takes keys up to {WIDEST_KEY} wide"
    if len(k) * k.shape[2] > MOST_HEADS:
        return f"takes up to {MOST_HEADS} heads in a batch"
    return None if installed("fla") else "needs fla-core, from the extra `cuda`"


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None,
    state: Tensor,
    reset: Tensor | None,
) -> tuple[Tensor, Tensor]:
    inputs = q, k, v, beta, log_decay, state
    differentiated = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in inputs
    )
    kernel = _chunked if differentiated or q.shape[1] > RECURRENT_TOKENS else _recurrent
    log_decay = None if log_decay is None else log_decay.float()
    if reset is None:
        return kernel(q, k, v, beta, log_decay, state, None)

    # The kernels take documents end to end in one row, each with an initial state of its own.
    batch, length = reset.shape
    opens = F.pad(reset[:, 1:], (1, 0), value=True).flatten()
    bounds = F.pad(opens.nonzero()[:, 0], (0, 1), value=batch * length)
    document = opens.cumsum(0).view(batch, length) - 1
    carried = torch.where(reset[:, 0, None, None, None], 0, state)
    initial = state.new_zeros(len(bounds) - 1, *state.shape[1:])
    initial = initial.index_copy(0, document[:, 0], carried)
    q, k, v, beta = (x.flatten(0, 1)[None] for x in (q, k, v, beta))
    log_decay = None if log_decay is None else log_decay.flatten(0, 1)[None]
    out, final = kernel(q, k, v, beta, log_decay, initial, bounds)
    return out[0].unflatten(0, (batch, length)), final[document[:, -1]]


def _chunked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None,
    state: Tensor,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_product import chunk_gated_delta_product

    return chunk_gated_delta_product(
        q=q.to(v.dtype),
        k=k.to(v.dtype),
        v=v,
        g=log_decay,
        beta=beta.to(v.dtype),
        num_householder=k.shape[1] // q.shape[1],
        scale=1.0,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=bounds,
    )


def _recurrent(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None,
    state: Tensor,
    bounds: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gated delta rule over all `T * n` steps. It has no gradient, and keeps float32 keys."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    steps = k.shape[1] // q.shape[1]
    if log_decay is not None:
        log_decay = F.pad(log_decay[:, :, None], (0, 0, 0, steps - 1)).flatten(1, 2)
    out, state = fused_recurrent_gated_delta_rule(
        q=q.repeat_interleave(steps, dim=1),
        k=k,
        v=v,
        g=log_decay,
        beta=beta,
        scale=1.0,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=None if bounds is None else bounds * steps,
    )
    return out[:, steps - 1 :: steps], state
