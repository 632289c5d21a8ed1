"""Arrays of NumPy, PyTorch, and any library with DLPack, such as JAX and CuPy."""
