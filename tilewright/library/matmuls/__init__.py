"""`matmul` and `grouped_matmul`."""
