"""The fragments and descriptors of `mma`, `wgmma`, `tcgen05` and TMA."""
