"""Runs a grid. Clusters go one after another, and more start only while those that run are polling memory."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, product
from math import prod

import numpy as np

from emulator.accesses import least_shared_bytes
from emulator.decoding import Kernel
from emulator.faults import require
from emulator.interpreter import Strand, run_region
from emulator.machine import LANES, Cluster
from emulator.memory import GlobalMemory
from emulator.scheduler import Blocked, Scheduler

_RESIDENT_BLOCKS = 132


@dataclass
class Launch:
    kernel: Kernel
    grid: tuple
    threads: int
    shared_bytes: int
    parameters: list
    """Integers. That of a tensor map is a key of `tensor_maps`."""
    memory: GlobalMemory
    tensor_maps: dict = field(default_factory=dict)
    independent_warps: tuple = ()
    """Warps that run the same code as the warp before them, and yet must be able to pass it."""
    scatters: bool = False
    """The program stores by tiles of indices, so the instructions of one `store` may write to the same place."""

    @cached_property
    def cell_bytes(self):
        return self.kernel.cell_bytes or least_shared_bytes(self.kernel)

    def run(self):
        shape = self.kernel.cluster
        require(self.threads <= min(1024, self.kernel.most_threads), "illegal", f"a block of {self.threads} threads")
        require(all(side % n == 0 for side, n in zip(self.grid, shape)), "illegal", "clusters do not fill the grid")
        require(self.shared_bytes <= (self.kernel.static_bytes or self.shared_bytes), "illegal", "too little LDS")
        scheduler = Scheduler(any("%globaltimer" in statement.sources for statement in self.kernel.statements))
        corners, running = _points(self.grid, shape), []

        def admit():
            running[:] = [task for task in running if not task.finished]
            if len(running) + prod(shape) > _RESIDENT_BLOCKS or (corner := next(corners, None)) is None:
                return False
            positions = [tuple(map(sum, zip(corner, at))) for at in _points(shape, (1, 1, 1))]
            running.extend(scheduler.start(self._run_block(b)) for b in Cluster(self, scheduler, positions).blocks)
            return True

        with np.errstate(all="ignore"):
            scheduler.run(admit)

    def _run_block(self, block):
        tasks = []
        for first, last in pairwise(sorted({0, *self.independent_warps, self.threads // LANES})):
            threads = block.everyone[first * LANES : last * LANES]
            parameters = [np.full(len(threads), x % (1 << 64), np.uint64) for x in self.parameters]
            tasks.append(block.scheduler.start(run_region(self.kernel.body, Strand(threads), parameters)))
        yield Blocked(lambda: all(task.finished for task in tasks))
        block.exit()


def _points(sides, steps):
    """x fastest."""
    return (point[::-1] for point in product(*(range(0, side, step) for side, step in zip(sides[::-1], steps[::-1]))))
