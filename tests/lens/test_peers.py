"""The fixed lenses, and the statistics of the tables."""

import pytest
import torch
from backbones import backbone
from contract import CLOSE, tokens
from torch.testing import assert_close

from hf_state.lens import statistics as stats
from hf_state.lens.peers import JacobianLens, LinearProbe, LogitLens


@torch.no_grad()
def test_the_logit_lens_applies_the_final_norm_once():
    model, ids = backbone("gpt2"), tokens()
    lens, own = LogitLens(model), model(ids, output_hidden_states=True)
    expected = model.lm_head(model.transformer.ln_f(own.hidden_states[1]))
    assert_close(lens.read(ids, 1), expected, **CLOSE)
    assert_close(lens.read(ids, 3), own.logits, **CLOSE)


def test_the_jacobian_lens_sums_later_positions_and_averages_sources_and_texts():
    model, prompts, ids = backbone("llama"), tokens(2, 5), tokens()
    decoder, norm = model.model, model.model.norm
    lens = JacobianLens.fit(model, texts=prompts, sweeps=2)

    def last_states(embeddings):
        kept = []
        with norm.register_forward_pre_hook(lambda _, args: kept.append(args[0])):
            decoder(inputs_embeds=embeddings)
        return kept[0].sum(dim=(0, 1))

    jacobian = torch.autograd.functional.jacobian(last_states, decoder.embed_tokens(prompts))
    mean = jacobian[:, :, 1:].mean(dim=(1, 2))
    assert_close(
        lens.read(ids, 0), model.lm_head(norm(decoder.embed_tokens(ids) @ mean.T)), **CLOSE
    )
    assert_close(lens.read(ids, 3), model(ids).logits, **CLOSE)


@torch.no_grad()
def test_the_probe_is_near_the_least_squares_fit():
    model, ids = backbone("llama"), tokens(200)
    states = model(ids, output_hidden_states=True).hidden_states
    x, final = (states[layer][:, 1:].flatten(0, 1) for layer in (2, 3))
    x = torch.cat([x, torch.ones(len(x), 1)], dim=1)
    expected = model.lm_head(x @ torch.linalg.lstsq(x, final).solution)
    reading = LinearProbe.fit(model, texts=ids, batch_size=64).read(ids, 2)
    assert_close(reading[:, 1:].flatten(0, 1), expected, atol=0.05, rtol=0)
    with pytest.raises(ValueError, match=r"LinearProbe\.fit"):
        LinearProbe(model).read(ids, 2)


def test_the_bootstrap_resamples_texts_and_not_tokens():
    by_text = torch.randn(1, 400, 1)
    value, low, high = stats.bootstrap(stats.mean, by_text.expand(2, -1, 9), seed=0)
    assert value == pytest.approx(float(by_text.mean()), abs=1e-6)
    assert high - low == pytest.approx(2 * 1.96 * float(by_text.std()) / 20, rel=0.1)


def test_correlations():
    pairs = torch.tensor([[1.0, 1], [2, 10], [2, 100], [4, 1000]])
    assert_close(stats.pearson(pairs[None]), torch.corrcoef(pairs.T)[0, 1])
    ranks = torch.tensor([[1, 2.5, 2.5, 4], [1, 2, 3, 4]])
    assert_close(stats.spearman(pairs[None]), torch.corrcoef(ranks)[0, 1])


def test_early_exit_sets_its_threshold_on_the_other_texts():
    agrees = torch.tensor([[[0, 1], [0, 1]], [[1, 1], [1, 0]]])
    sure = torch.tensor([[[0.5, 0.9], [0.8, 0.4]], [[0.7, 0.9], [0.9, 0.3]]])
    found = stats.early_exit(agrees, sure, torch.tensor([0.75, 0.25]))
    assert found["settled share"].tolist() == [[[0.25, 0.75], [0.25, 0.0]]]
    assert found["skipped share"].tolist() == [[[0.75, 0.0]]]
    assert found["agreement"].tolist() == [[[0.0, 1.0]]]
