"""Arrays of NumPy, PyTorch, JAX, CuPy and any library with DLPack, and calls under their traces."""

from tilewright.runtime.tracing import on_first_use

__getattr__ = on_first_use(__name__, "jax_calls", "jax_kernels", "torch_kernels", "torch_op_gradients", "torch_tracing")
