"""The host CPU, which runs blocks on a pool of threads."""
