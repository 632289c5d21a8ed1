"""Where a kernel runs: a folder for each kind of device, and `simulation` for the simulator."""
