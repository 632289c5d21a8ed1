"""The state of a running cluster, of each of its blocks, and of a set of a block's threads."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from emulator.clocks import Clocks
from emulator.faults import Fault, require
from emulator.memory import RANK_SHIFT, SharedMemory
from emulator.shadow import Access

LANES = 32
WARPGROUP = 128
_TENSOR_ENGINES = 32


def warpgroup_of(warp):
    size = WARPGROUP // LANES
    return range(warp // size * size, warp // size * size + size)


class Cluster:
    def __init__(self, launch, scheduler, positions):
        self.launch, kernel = launch, launch.kernel
        engines = LANES * len(kernel.uses("mbarrier.init"))
        if kernel.uses(("wgmma", "cp.async.bulk", "cp.reduce")):
            engines += 3 * launch.threads // LANES
        if kernel.uses("tcgen05.commit"):
            engines += _TENSOR_ENGINES
        copies = bool(kernel.uses(("cp.async.ca", "cp.async.cg")))
        self.clocks = Clocks(len(positions), launch.threads, copies, engines * len(positions))
        self.blocks = [Block(self, scheduler, rank, position) for rank, position in enumerate(positions)]
        self.shadows, self.meetings = {}, {}
        self.tensor_known = None
        self.released = {}
        """The clock that an atomic with `release` left at each address."""


class Block:
    def __init__(self, cluster, scheduler, rank, position):
        launch = cluster.launch
        self.cluster, self.scheduler, self.rank, self.position = cluster, scheduler, rank, position
        self.shared = SharedMemory(rank, launch.shared_bytes, launch.cell_bytes, cluster.clocks)
        self.everyone = Threads(self, np.arange(launch.threads))
        self.mbarriers, self.meetings, self.arrivals = {}, {}, {}
        self.groups = defaultdict(list)
        """For each kind of asynchronous work, its commits: when, and which threads made each."""
        self.registers = np.full(launch.threads // LANES, launch.kernel.registers or 0)
        self.register_changes = defaultdict(list)
        """For each warp, every `setmaxnreg` that it ran, and when."""
        self.wgmma_fenced = np.zeros(launch.threads, bool)
        self.tensor_memory, self.tensor_engines = None, {}
        self.named = defaultdict(lambda: np.full(launch.threads, 0xDEADBEEF, np.uint32))
        self.running, self.store_began = None, 0
        self.orders, self.storing = None, None
        """On AMD's chips: the order of the accesses to each memory, and the source position of the latest store."""

    def exit(self):
        require(self.tensor_memory is None, "illegal", "a block exits with tensor memory still allocated")
        for warp, changes in list(self.register_changes.items()):
            alike = all(len(self.register_changes[other]) == len(changes) for other in warpgroup_of(warp))
            require(alike, "illegal", f"only some warps of the warpgroup of warp {warp} run a `setmaxnreg`")
        clocks = self.cluster.clocks
        late = self.shared.last_visits > clocks.release(self.everyone.ids)[0]
        if late.any() and not self.scheduler.timeouts:
            raise Fault("race", f"a block exits while {clocks.name_of(late.argmax())} may still use its shared memory")
        self.shared.is_live = False


class Threads:
    def __init__(self, block, numbers):
        self.block, self.numbers, self.clocks = block, numbers, block.cluster.clocks
        self.ids = numbers + block.rank * block.cluster.launch.threads
        """Their numbers in the cluster, which are their agents."""

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, chosen):
        return Threads(self.block, self.numbers[chosen])

    def __str__(self):
        first, last = self.numbers[[0, -1]]
        who = f"thread {first}" if first == last else f"{len(self)} threads from {first} to {last}"
        return f"{who} of block {self.block.position}"

    @property
    def lanes(self):
        return self.block.cluster.launch.kernel.lanes

    @cached_property
    def warps(self):
        """Their numbers, for an instruction that all the lanes of a warp must run together."""
        warps = np.unique(self.numbers // self.lanes)
        require(len(self) == self.lanes * len(warps), "illegal", "only some lanes of a warp run an aligned instruction")
        return warps

    def split(self, keys):
        """Each distinct key, with a choice of the threads that have it."""
        if (keys == keys[0]).all():
            return [(int(keys[0]), slice(None))]
        return [(int(key), keys == key) for key in np.unique(keys)]

    @cached_property
    def wgmma_agents(self):
        agents = np.empty(len(self), int)
        for group, chosen in self.split(self.numbers // WARPGROUP):
            agents[chosen] = self.clocks.engine(f"the `wgmma` of warpgroup {group} of rank {self.block.rank}")
        return agents

    def storages(self, space, addresses):
        """Each memory that the addresses are in, with a choice of those that are in it."""
        cluster = self.block.cluster
        if space == "global":
            return [(cluster.launch.memory.at(addresses), slice(None))]
        if space != "shared::cluster":
            return [(self.block.shared, slice(None))]
        ranks = self.split(addresses >> RANK_SHIFT)
        require(ranks[-1][0] < len(cluster.blocks), "address", f"the cluster has no block of rank {ranks[-1][0]}")
        return [(cluster.blocks[rank].shared, chosen) for rank, chosen in ranks]

    def touch(self, access, space, addresses, size_bytes, actor=None, peers_since=None):
        """Checks an access, and yields each memory with the offsets in it and the choice of addresses."""
        addresses, actor = addresses.astype(np.int64), actor or self.clocks.as_threads(self.ids)
        for storage, chosen in self.storages(space, addresses):
            offsets = storage.offsets(addresses[chosen], size_bytes, access)
            # A kernel that has given up on a wait runs on with no regard for order.
            if (shadow := storage.shadow_in(self.block.cluster, actor[chosen])) and not self.block.scheduler.timeouts:
                shadow.record(access, offsets, size_bytes, actor[chosen], peers_since)
            yield storage, offsets, chosen

    def read(self, space, addresses, size_bytes, actor=None, access=Access.READ):
        data = np.empty((len(addresses), size_bytes), np.uint8)
        for storage, offsets, chosen in self.touch(access, space, addresses, size_bytes, actor):
            data[chosen] = storage.get(offsets, size_bytes)
        return data

    def write(self, space, addresses, data, actor=None, access=Access.WRITE, peers_since=None):
        for storage, offsets, chosen in self.touch(access, space, addresses, data.shape[1], actor, peers_since):
            storage.put(offsets, data[chosen])
            if access is Access.WRITE and not peers_since:
                kept = storage.get(offsets, data.shape[1]) == data[chosen]
                require(kept, "race", f"one instruction writes two values to one place in {storage.name}")
            self.block.scheduler.changes += (space == "global" and storage.may_be_polled) or access is Access.UPDATE

    def commit(self, kind):
        members = np.zeros(len(self.block.everyone), bool)
        members[self.numbers] = True
        self.block.groups[kind].append((self.clocks.tick(), members))

    def finished_by(self, kind, in_flight):
        """For each thread, when it committed the newest group that a wait with this count covers, or 0."""
        times, newer = np.zeros(len(self), np.int32), np.zeros(len(self), int)
        for time, members in reversed(self.block.groups[kind]):
            mine = members[self.numbers]
            times[mine & (newer == in_flight)] = time
            newer += mine
            if newer.min() > in_flight:
                break
        return times
