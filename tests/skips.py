"""The reasons for which a test may skip: missing hardware, or something optional that is not installed.

`conftest.py` fails any other skip. Mark what should not run with `only_if`, which deselects it, and assert what a
target refuses, as `refusals.py` does.
"""

NO_GPU = "needs a GPU"
NO_HOPPER = "needs a Hopper GPU"
NO_SM_100A = "needs an sm_100a GPU"
NO_NVIDIA = "needs an NVIDIA GPU"
NOT_ALONE = "on an AMD GPU, needs a run of `pytest -m gpu` by itself"
NO_FULL_DEVICE = "needs /dev/full"

NO_HIP = "needs HIP's headers or library, as in ROCM_PATH"
NO_CHROMIUM = "needs Chromium on the PATH"
NO_JAX_FOR_GPU = "needs JAX with its GPU back end"
NO_TORCH_FOR_GPU = "needs PyTorch with its GPU back end"
NO_GLUON_CASES = "needs the optional file of answers recorded from Gluon"

OPTIONAL_PACKAGES = (
    *("torch", "transformers", "jax", "cupy", "nbformat", "nbclient", "pygls", "triton", "llvmlite", "ascendnpuir"),
)
"""For `pytest.importorskip`. A machine that runs only the GPU tests may lack any of them."""

ALLOWED = {
    *(NO_GPU, NO_HOPPER, NO_SM_100A, NO_FULL_DEVICE, NO_CHROMIUM, NO_JAX_FOR_GPU, NO_GLUON_CASES),
    *(NO_HIP, NO_NVIDIA, NOT_ALONE, NO_TORCH_FOR_GPU),
    *(f"could not import '{name}': No module named '{name}'" for name in OPTIONAL_PACKAGES),
}
