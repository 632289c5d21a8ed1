"""The only code that imports MLIR. A back end imports `common`, and never another back end."""
