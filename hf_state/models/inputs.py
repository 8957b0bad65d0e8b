"""transformers' many ways to describe a batch, reduced to a mixer's `mask` and `reset`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedConfig
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.output_capturing import selected_hidden_states

accepts_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")

# Read by `find_resets` or by the loss, or implied by what those read.
_UNDERSTOOD = {
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    *("num_items_in_batch", "shift_labels", "ignore_index"),
}


def check_inputs(input_ids: Tensor | None, inputs_embeds: Tensor | None, extra: dict) -> Tensor:
    """Refuse what the model would otherwise ignore. Returns whichever input was given."""
    for name, value in extra.items():
        if name not in _UNDERSTOOD and value is not None and value is not (name == "is_causal"):
            raise ValueError(f"hf_state models do not support the argument `{name}`.")
    given = [tokens for tokens in (input_ids, inputs_embeds) if tokens is not None]
    if len(given) != 1:
        raise ValueError("Give exactly one of `input_ids` and `inputs_embeds`.")
    if given[0].ndim != (2 if inputs_embeds is None else 3) or not given[0].numel():
        raise ValueError(
            "The input must be a batch of at least one row and one token, not a tensor of shape "
            f"{list(given[0].shape)}."
        )
    return given[0]


def real_tokens(attention_mask: Tensor | None, tokens: Tensor, past: int) -> Tensor | None:
    """The mask of the new positions, or None if none is padding. It may cover the cached ones."""
    if attention_mask is None:
        return None
    batch, length = tokens.shape[:2]
    if attention_mask.shape not in ((batch, length), (batch, past + length)):
        raise ValueError(
            f"`attention_mask` must have shape {[batch, past + length]}, not "
            f"{list(attention_mask.shape)}. Only padding masks are supported."
        )
    mask = attention_mask[:, -length:].to(tokens.device, torch.bool)
    return None if mask.all() else mask


def find_resets(
    tokens: Tensor, mask: Tensor | None, position_ids: Tensor | None, extra: dict[str, Any]
) -> Tensor | None:
    """Where a document opens in packed rows, or None if nothing says that one does.

    As in transformers, that is wherever `position_ids` do not go up by one. Position 0 at the start
    of a row opens one too, whatever the cache holds.
    """
    batch, length = tokens.shape[:2]
    real = tokens.new_ones(batch, length, dtype=torch.bool) if mask is None else mask
    opens = torch.zeros_like(real)
    if position_ids is not None:
        if position_ids.ndim != 2 or position_ids.shape[1] != length:
            raise ValueError(
                f"`position_ids` must have shape {[batch, length]}, not {list(position_ids.shape)}."
            )
        position_ids = position_ids.to(tokens.device)
        opens |= (position_ids == 0) | F.pad((position_ids.diff() != 1) & real[:, :-1], (1, 0))
    if (documents := extra.get("seq_idx")) is not None:
        opens |= F.pad(documents.diff() != 0, (1, 0))
    if (bounds := extra.get("cu_seq_lens_q")) is not None:
        if bounds[0] != 0 or bounds[-1] != opens.numel() or (bounds.diff() < 0).any():
            raise ValueError(
                f"`cu_seq_lens_q` must rise from 0 to {opens.numel()}, the input's size."
            )
        opens.view(-1)[bounds[bounds < opens.numel()].long()] = True
    if mask is not None:
        # A document whose first positions are padding opens at its first real token.
        opened = opens.cumsum(dim=1)
        before = F.pad((opened * real).cummax(dim=1).values[:, :-1], (1, 0))
        declared = documents is not None or bounds is not None
        opens = real & ((opened > before) if declared else opens)
    return opens if opens.any() else None


def inner_resets(reset: Tensor | None, mask: Tensor | None) -> Tensor | None:
    """`reset` for a model with no past, or None if it only marks each row's first real token."""
    if reset is None:
        return None
    later = reset[:, 1:] if mask is None else reset & (mask.cumsum(dim=1) > 1)
    return reset if later.any() else None


def chosen_depths(wanted: bool | int | list[int] | None, config: PreTrainedConfig) -> set[int]:
    """The entries of `hidden_states` that `output_hidden_states` asks for."""
    depths = range(config.get_text_config().num_hidden_layers + 1)
    wanted = config.output_hidden_states if wanted is None else wanted
    if (indices := selected_hidden_states(wanted)) is None:
        return set(depths if wanted else ())
    return {depth for depth in depths if depth in indices or depth - len(depths) in indices}
