"""Our calls of fla-core's kernels against the reference. `test_triton.py` runs this file."""

from importlib import import_module

import pytest
import torch
import triton

from hf_state.kernels.delta_product import delta_product

from .cases import DEVICE, assert_near, delta_inputs, delta_results, ragged

# The interpreter's bfloat16 arithmetic is wrong.
TOLERANCES = {torch.float16: 5e-3} | ({torch.bfloat16: 4e-2} if DEVICE == "cuda" else {})


class Counter(int):
    """A loop counter is a tensor to the compiler, but to the interpreter an int without `to`."""

    def to(self, dtype):
        return triton.language.cast(int(self), dtype)


@pytest.fixture(autouse=True, scope="module")
def _make_fla_interpretable():
    if DEVICE == "cuda":
        return
    original = triton.runtime.Autotuner.__init__

    def first_only(self, function, names, configs, *arguments, **options):
        """The interpreter cannot time the configs that an autotuner chooses among."""
        original(self, function, names, configs[:1], *arguments, **options)

    triton.runtime.Autotuner.__init__ = first_only
    for name in ("gated_delta_product.chunk_fwd_h", "common.chunk_delta_h"):
        import_module(f"fla.ops.{name}").range = lambda *bounds: map(Counter, range(*bounds))


@pytest.fixture(params=TOLERANCES)
def dtype(request):
    return request.param


def half_inputs(dtype, *shape, gated):
    """Unequal K and V, and keys shorter than 1, expose a wrong layout or a second normalisation."""
    inputs = delta_inputs(*shape, device=DEVICE)
    inputs |= {"k": 0.9 * inputs["k"], "v": inputs["v"].to(dtype)}
    return {name: x for name, x in inputs.items() if gated or name != "log_decay"}


@pytest.mark.parametrize(("steps", "gated", "packed"), [(1, False, False), (3, True, True)])
def test_decoding(dtype, steps, gated, packed):
    inputs = half_inputs(dtype, 2, 4, 2, 6, 8, steps, gated=gated)
    if packed:
        inputs["reset"] = torch.tensor([[1, 0, 0, 1], [0, 0, 0, 0]], device=DEVICE).bool()
        inputs["mask"] = torch.tensor([[1, 1, 0, 1], [0, 1, 1, 0]], device=DEVICE).bool()
    out, state = delta_product(**inputs, backend="triton")
    expected, last = delta_product(**inputs, backend="reference")
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(state, last)


@pytest.mark.parametrize(
    ("shape", "gated", "packed"),
    [
        ((1, 70, 2, 16, 32, 1), False, False),
        ((2, 20, 1, 32, 16, 2), True, True),
        ((1, 70, 1, 20, 12, 3), True, False),
    ],
)
def test_training(dtype, shape, gated, packed):
    inputs = half_inputs(dtype, *shape, gated=gated)
    flags = ragged(*shape[:2], DEVICE) if packed else {}
    if packed:
        flags["mask"][1, 9] = flags["reset"][1, 9] = True
    expected = delta_results(inputs, **flags, backend="reference")
    assert_near(delta_results(inputs, **flags, backend="triton"), expected, TOLERANCES[dtype])


def test_extreme_gates_and_keys_stay_finite(dtype):
    inputs = half_inputs(dtype, 1, 20, 3, 16, 16, 2, gated=True)
    inputs["log_decay"][:] = torch.tensor([0, -20, -1e4])
    inputs["beta"].fill_(2)
    inputs["k"][:, :10], inputs["k"][:, 20:] = 0, inputs["k"][:, 19:20]
    assert all(x.isfinite().all() for x in delta_results(inputs, backend="triton").values())


@pytest.mark.parametrize(
    ("shape", "dtype", "erase", "message"),
    [
        ((1, 1, 1, 4, 4, 1), torch.float32, True, "half precision"),
        ((1, 1, 1, 4, 4, 1), torch.float16, False, "erase term"),
        ((1, 1, 1, 257, 4, 1), torch.float16, True, "up to 256 wide"),
        ((256, 1, 256, 1, 1, 1), torch.float16, True, "up to 65535 heads"),
    ],
)
def test_what_the_kernels_cannot_take_is_refused(shape, dtype, erase, message):
    with pytest.raises(ValueError, match=message):
        delta_product(**half_inputs(dtype, *shape, gated=True), erase=erase, backend="triton")
