"""The Triton kernels: run on a GPU or else in the interpreter, and compiled for three GPUs.

Triton chooses between compiling and interpreting when it is imported, and importing fla can change
transformers, so the cases in `on_triton_*.py` run in a process of their own.
"""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")


@pytest.mark.parametrize("name", ["table_scan", "delta_product"])
def test_in_a_fresh_process(name):
    if name == "delta_product" and find_spec("fla") is None:
        pytest.skip("fla-core is not installed")
    cases = Path(__file__).with_name(f"on_triton_{name}.py")
    environment = os.environ | {"TRITON_INTERPRET": "0" if torch.cuda.is_available() else "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", str(cases)]
    subprocess.run(command, env=environment, check=True)


def variants():
    from hf_state.kernels import table_scan_triton as kernels

    flat = {"CHUNK": kernels.CHUNK, "BLOCK": kernels.BLOCK}
    yield kernels._scan_kernel, flat
    yield kernels._compose_kernel, flat
    yield kernels._compose_kernel, flat | {"grads": None}
    # A launch makes a constant of any integer that equals 1.
    for size, constants in ((2, {"onward": None, "length": 1, "heads": 1}), (8, {}), (256, {})):
        rows, width = kernels.adjoint_block(size)
        block = {"CHUNK": kernels.CHUNK, "ROWS": rows, "WIDTH": width}
        yield kernels._adjoint_kernel, block | constants


@pytest.mark.parametrize("target", [("cuda", 80, 32), ("cuda", 90, 32), ("hip", "gfx942", 64)])
def test_compiles_with_64_bit_offsets_one_grid_axis_and_no_spills(target, tmp_path):
    types = dict.fromkeys(["tables", "starts", "states", "composed"], "*u8")
    types |= dict.fromkeys(["grads", "sums", "onward", "result"], "*fp32")
    for kernel, constants in variants():
        signature = {name: types.get(name, "i32") for name in kernel.arg_names}
        signature |= dict.fromkeys(constants, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, constexprs=constants)
        code = triton.compile(source, target=triton.backends.compiler.GPUTarget(*target)).asm
        assert set(re.findall(r"tt\.addptr .*(i\d+)>? loc", code["ttir"])) == {"i64"}
        assert not re.search(r"arith\.muli .*[ x]i32", code["ttir"])
        assert set(re.findall(r"tt\.get_program_id (\w)", code["ttir"])) == {"x"}
        if target[0] == "hip":
            assert ".vgpr_spill_count: 0" in code["amdgcn"]
        else:
            (tmp_path / "kernel.cubin").write_bytes(code["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
            assert "STACK:0 " in subprocess.check_output(command, text=True)
