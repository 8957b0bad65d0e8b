"""The files of a saved model's folder."""

SHIM = "modeling_hf_state"
CARD, RESULTS = "README.md", "results.json"
ADAPTER_FILES = ("adapter_config.json", "adapter_model.*")
# Left beside a new model, an old one's shards or adapter would load.
MODEL_FILES = (
    *("config.json", "generation_config.json", f"{SHIM}.py"),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("model.grafts.safetensors", "pytorch_model*.bin", "pytorch_model.bin.index.json"),
    *ADAPTER_FILES,
)
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json"),
)
