"""The parts of emission that name no vendor's instruction. Those that take a `GpuContext` are for GPUs only."""
