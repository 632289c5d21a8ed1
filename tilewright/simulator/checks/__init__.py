"""Finds races, hangs, and results that depend on the order of atomics."""
