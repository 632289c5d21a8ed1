"""From a kernel with its compile-time parameters settled to machine code, and the cache that keeps it on disk."""
