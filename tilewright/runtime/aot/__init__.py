"""Ahead-of-time compilation: bundles that run with no compiler, and export to C."""
