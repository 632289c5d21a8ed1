"""From checked IR to machine code. `pipeline` runs the passes in order, and `backends/` emits MLIR."""
