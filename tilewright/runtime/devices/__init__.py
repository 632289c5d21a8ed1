"""Where a kernel runs: a folder for each kind of device, `gpu/` for what two of them share, and the simulator."""
