"""Compiles a kernel instance to machine code, and caches the result on disk."""
