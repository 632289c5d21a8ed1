"""The CPU back end. `plan` needs no MLIR; the rest builds it, and `toolchain` runs it."""
