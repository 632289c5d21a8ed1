"""Passes that insert barriers, fences and waits."""
