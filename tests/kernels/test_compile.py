"""Tests that the kernels compile for each target GPU, which Triton can do without a GPU.

Compilation runs in a subprocess, because it is unavailable in a process that has TRITON_INTERPRET set.
"""

import json
import os
import subprocess
import sys

import pytest

TARGET_SM_VERSIONS = [75, 80, 86, 89, 90, 120]
SHARED_MEMORY_BYTES = 64 * 1024  # The minimum over all target GPUs.


def compile_kernels():
    """Return (cubin size, shared memory bytes, whether tensor cores are used) for each kernel and target."""
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from forgedeploy.kernels import add_norm, head, window_attention

    def make_fp16_tensor(*shape):
        return torch.empty(shape, dtype=torch.float16)

    x = make_fp16_tensor(2, 196, 96)
    launches = {
        "window 7": window_attention.prepare_launch(
            make_fp16_tensor(2, 196, 288), make_fp16_tensor(4, 3, 49, 49), torch.arange(196), x
        ),
        "window 5": window_attention.prepare_launch(
            make_fp16_tensor(1, 100, 768),
            make_fp16_tensor(4, 8, 25, 25),
            torch.arange(100).int(),
            make_fp16_tensor(1, 100, 256),
        ),
        "add_norm": add_norm.prepare_launch(
            x, x, make_fp16_tensor(96), make_fp16_tensor(96), 1e-5, make_fp16_tensor(2, *x.shape)
        ),
        "head": head.prepare_launch(
            x, make_fp16_tensor(16, 96), make_fp16_tensor(1536, 96), make_fp16_tensor(1), 1e-5, torch.empty(2, 56, 56)
        ),
    }
    triton_types = {
        torch.float16: "*fp16",
        torch.float32: "*fp32",
        torch.int64: "*i64",
        torch.int32: "*i32",
        int: "i32",
        float: "fp32",
    }
    results = {}
    for name, launch in launches.items():
        argument_types = [triton_types[getattr(value, "dtype", type(value))] for value in launch.arguments]
        signature = dict(
            zip(launch.kernel.arg_names, argument_types + ["constexpr"] * len(launch.constants), strict=True)
        )
        for sm in TARGET_SM_VERSIONS:
            compiled_kernel = triton.compile(
                ASTSource(launch.kernel, signature, launch.constants), target=GPUTarget("cuda", sm, 32)
            )
            results[f"{name} {sm}"] = (
                len(compiled_kernel.asm["cubin"]),
                compiled_kernel.metadata.shared,
                "mma" in compiled_kernel.asm["ptx"],
            )
    return results


@pytest.fixture(scope="module")
def compiled():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", "tests.kernels.test_compile"], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout)


@pytest.mark.parametrize("sm", TARGET_SM_VERSIONS)
@pytest.mark.parametrize("kernel", ["window 7", "window 5", "add_norm", "head"])
def test_kernel_compiles_for_target(compiled, kernel, sm):
    cubin_size, shared_bytes, uses_tensor_cores = compiled[f"{kernel} {sm}"]
    assert cubin_size > 0 and shared_bytes <= SHARED_MEMORY_BYTES
    assert uses_tensor_cores or sm == 75 or kernel == "add_norm"


if __name__ == "__main__":
    print(json.dumps(compile_kernels()))
