"""The back end for Ascend NPUs. It ends at the MLIR that the vendor's compiler takes, and needs no MLIR library."""
