"""A retrofit under its backbone's own head, and under the two classification heads."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationMixin
from transformers.modeling_layers import GenericForTokenClassification
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple

from hf_state.models.heads import StackForSequenceClassification
from hf_state.models.inputs import accepts_past_key_values, check_inputs
from hf_state.models.pretrained import DynamicCacheOnly
from hf_state.retrofit.model import RetrofitModel


class RetrofitForCausalLM(RetrofitModel, DynamicCacheOnly, GenerationMixin):
    @property
    def lm_head(self) -> nn.Module:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_output_embeddings(value)

    @accepts_past_key_values
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_passes: int | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`num_passes` overrides how often each `Loop` runs."""
        inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache
        length = check_inputs(input_ids, inputs_embeds, {}).shape[1]
        keep, first = logits_to_keep, 0
        if isinstance(keep, int):
            first = max(0, length - keep) if keep else 0
        elif keep.ndim == 1 and keep.dtype != torch.bool and len(keep):
            keep = keep.where(keep >= 0, keep + length)
            first = int(keep.min())
        outputs, start, driver = self._decode(
            *inputs, num_passes=num_passes, wanted_from=first, **kwargs
        )
        if start and isinstance(keep, Tensor):
            keep = keep - start
        hidden = slice_logits_to_keep(outputs["last_hidden_state"], keep)
        logits = driver.logits(hidden) if hidden.ndim == 3 else driver.logits(hidden[None])[0]
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, vocab_size=logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, cache=outputs.cache, hidden_states=outputs.hidden_states
        )


class RetrofitForSequenceClassification(RetrofitModel):
    forward = StackForSequenceClassification.forward

    def _add_head(self) -> None:
        self.score = nn.Linear(self.config.hidden_size, len(self.config.id2label or ()), bias=False)


class RetrofitForTokenClassification(RetrofitModel):
    forward = GenericForTokenClassification.forward

    def _add_head(self) -> None:
        self.dropout = nn.Identity()
        self.score = nn.Linear(self.config.hidden_size, len(self.config.id2label or ()))
