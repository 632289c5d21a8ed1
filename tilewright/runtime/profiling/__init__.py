"""Runs an instrumented build, and reports where the time goes inside the kernel."""
