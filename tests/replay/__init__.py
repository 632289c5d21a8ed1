"""Compiles the project's kernels at two commits, and lists those whose code differs. Start with `run.py`."""
