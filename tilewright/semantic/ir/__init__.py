"""The tile IR: `core` has values, regions and the base of all ops, and `ops/` declares each op."""
