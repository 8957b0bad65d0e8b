"""Retrofits a tiny random model of each of transformers' causal families, and checks the result.

`python tests/retrofit/families.py` prints the table of families in docs/results.md.
"""

import copy
import re
import tempfile
import warnings
from collections import defaultdict

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import hf_state as hs

FAMILIES = sorted(name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if "hf_state" not in name)
VOCAB, MAX_PARAMETERS = 40, 3_000_000
# Families name their sizes differently. Each takes the ones that its config has.
SIZES = {
    VOCAB: "vocab_size vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd n_embed embed_dim word_embed_proj_dim embedding_size",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers num_experts num_local_experts
        n_routed_experts moe_num_experts rotary_dim encoder_layers""",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads num_key_value_heads
        num_experts_per_tok moe_topk moe_k eos_token_id""",
    16: """head_dim v_head_dim kv_lora_rank q_lora_rank intermediate_size moe_intermediate_size
        shared_expert_intermediate_size shared_intermediate_size ffn_dim decoder_ffn_dim n_inner dff
        ffn_hidden_size hidden_size_per_layer_input""",
    8: "qk_rope_head_dim qk_nope_head_dim",
    64: "max_position_embeddings n_positions",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
    0.1: "initializer_range",
}
# What a few families' default configs lack.
EXTRA = {
    "cpmant": {"dim_head": 8, "dim_ff": 16},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 16, "hidden_size": 32},
    },
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 5},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xlm": {"emb_dim": 32},
}

# Refusals that differ only in a class's name or an error's text share a row.
GROUPS = {
    "its cache has a": "its cache is not plain keys and values",
    "a trial run failed": "it fails a trial run",
    "its (layers|hidden|decoder) ": "it is not one chain of cached layers on one hidden state",
}


def tiny(family):
    saved = AutoConfig.for_model(family).to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in saved}
    if "qk_rope_head_dim" in sizes:
        sizes.pop("head_dim", None)
    if saved.get("sliding_window"):
        sizes["sliding_window"] = 5
    config = AutoConfig.for_model(family, **sizes | EXTRA.get(family, {}))
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MAX_PARAMETERS:
        raise MemoryError(family)
    model = AutoModelForCausalLM.from_config(config).float().eval()
    model(input_ids=torch.tensor([[3, 4, 5]]))
    return model


def same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)


def pads_well(model, ids):
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    padding = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    padded, alone = model(input_ids=ids, **padding).logits[0, 3:], model(ids[:1, 3:]).logits[0]
    return (padded - alone).abs().max() <= 1e-4 * alone.abs().max()


def check(base):
    """Fresh, it is its base. With random gates it survives cuts, padding, generation and saving."""
    ids = torch.randint(3, VOCAB, (2, 9))
    mix = hs.Mix(hs.DeltaProduct(num_heads=2, head_dim=4), layers=[1])
    model = hs.retrofit(
        base, mix, hs.Loop(layers=[1, 2]), hs.Feedback(source=2, target=0, block_size=4)
    )
    own = base(input_ids=ids).logits
    same(model(ids).logits, own)
    for parameter in model.grafts.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    model = hs.retrofit(model, hs.Recirculate(source=2, target=1))
    for model in (model, hs.retrofit(model, window=6)):  # noqa: B020
        logits = model(ids).logits
        assert not torch.allclose(logits, own, atol=1e-4 * float(own.abs().max()))
        cache = model(ids[:, :4], use_cache=True).cache
        same(model(ids[:, 4:], cache=cache).logits, logits[:, 4:])
        assert pads_well(model, ids) or not pads_well(base, ids), "padding changes its logits"
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    made = model.generate(ids, do_sample=False, eos_token_id=None, **options)
    same(made.logits[1], model(made.sequences[:, :-1]).logits[:, -1])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        same(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, logits)


def grouped(reason):
    return next((group for start, group in GROUPS.items() if re.match(start, reason)), reason)


@torch.no_grad()
def outcome(family):
    """A row of the table. Anything but a refusal by `retrofit` is raised."""
    torch.manual_seed(0)
    try:
        base = tiny(family)
    except Exception:
        try:
            with torch.device("meta"):
                base = AutoModelForCausalLM.from_config(AutoConfig.for_model(family))
        except Exception:
            return "Not tried: transformers cannot build it from its default config"
    try:
        hs.retrofit(base)
    except ValueError as refusal:
        return "Refused: " + grouped(str(refusal).partition(": ")[2].rstrip("."))
    if base.device.type == "meta":
        return "Not tried: no tiny model of it could be built"
    check(base)
    return "Works"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    rows = defaultdict(list)
    for family in FAMILIES:
        rows[outcome(family)].append(f"`{family}`")
    print("| Outcome | Count | Model types |\n|---|---|---|")
    for verdict in sorted(rows, reverse=True):
        print(f"| {verdict} | {len(rows[verdict])} | {', '.join(rows[verdict])} |")


if __name__ == "__main__":
    main()
