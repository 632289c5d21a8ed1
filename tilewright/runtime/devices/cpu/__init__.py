"""This machine's processor, on a pool of threads."""
