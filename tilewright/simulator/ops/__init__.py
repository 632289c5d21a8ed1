"""A handler for each op of the IR, which computes it on NumPy."""
