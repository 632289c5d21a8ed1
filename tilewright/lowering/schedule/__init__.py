"""Passes that choose MMA instructions, pipeline loops, and give warps their roles."""
