"""What one NFSM `Mix` costs: `python benchmarks/retrofit_cost.py`, on an idle machine."""

import resource
import statistics
import time

import torch
from transformers import AutoModelForCausalLM

import hf_state as hs

NFSM = hs.NFSM(num_heads=8, num_states=8)


def long_prompt(length: int = 1_000_000) -> None:
    """Uniformly random tokens are the worst case, since the shortcut reads a repeated one once."""
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = hs.retrofit(base, hs.Mix(NFSM, layers=[2], source="embeddings"), window=32)
    ids = torch.randint(base.config.vocab_size, (1, length))
    started = time.perf_counter()
    model.generate(ids, max_new_tokens=5, do_sample=False, pad_token_id=0)
    seconds = time.perf_counter() - started
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # as on Linux
    print(f"distilgpt2, {length:,} tokens: {seconds:.1f} s, {gigabytes:.2f} GB at most")


def overhead(length: int = 256, rounds: int = 50, steps: int = 4) -> None:
    """The two models take turns, and the figure is the median ratio of a pair of calls."""
    base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    models = base, hs.retrofit(base, hs.Mix(NFSM, layers=[15]))
    ratios: dict[str, list[float]] = {"prefill": [], "decoding": []}
    for turn in range(rounds):
        caches = [None, None]
        for size in (length, *[1] * steps):
            ids, seconds = torch.randint(base.config.vocab_size, (1, size)), [0.0, 0.0]
            for i in (0, 1) if turn % 2 else (1, 0):
                started = time.perf_counter()
                caches[i] = models[i](ids, cache=caches[i], use_cache=True, logits_to_keep=1).cache
                seconds[i] = time.perf_counter() - started
            ratios["prefill" if size > 1 else "decoding"].append(seconds[1] / seconds[0])
    for phase, values in ratios.items():
        print(f"SmolLM2-135M, {phase}: {statistics.median(values) - 1:+.1%}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        long_prompt()  # first, so that the peak memory is its own
        overhead()
