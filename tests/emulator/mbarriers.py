"""mbarriers. A phase completes when no arrivals and no bytes are outstanding, and hands its clock to its waiters."""

import numpy as np

from emulator.faults import Fault, require
from emulator.instructions import ptx
from emulator.memory import RANK_SHIFT
from emulator.scheduler import Blocked
from emulator.shadow import Access

_BYTES = 8
_LIMIT = (1 << 20) - 1


class MBarrier:
    def __init__(self, block, offset, count, maker):
        self._block, self._clocks = block, block.cluster.clocks
        self.name = f"the mbarrier at byte {offset} of rank {block.rank}"
        self._count, self._pending, self._bytes, self.phase = count, count, 0, 0
        self._made = maker, self._clocks.tick()
        self._gathered, self._completed = self._clocks.blank(), self._clocks.blank()
        self._looks = self._clocks.blank()[0]
        """When each thread last saw a phase complete."""

    def __str__(self):
        return f"{self.name}, whose phase {self.phase} lacks {self._pending} arrivals and {self._bytes} bytes"

    def use(self, threads):
        maker, time = self._made
        knows = self._clocks.known[threads.ids, 0, maker] >= time
        require(knows, "race", f"a use of {self.name} is not ordered after its initialization")
        self._block.shared.visit(threads.ids, self._clocks.tick())

    def signal(self, clock, arrivals=0, more_bytes=0):
        np.maximum(self._gathered, clock, out=self._gathered)
        self._pending, self._bytes = self._pending - arrivals, self._bytes + more_bytes
        require(self._pending >= 0, "barrier", f"too many arrivals at {self.name}")
        require(abs(self._bytes) <= _LIMIT, "barrier", f"the bytes of {self.name} overflow")
        if self._pending or self._bytes:
            return
        if (late := self._looks > self._gathered[0]).any() and not self._block.scheduler.timeouts:
            waiter = self._clocks.name_of(late.argmax())
            raise Fault("barrier", f"phase {self.phase} of {self.name} may complete before {waiter} sees the last one")
        self._completed, self._pending, self.phase = self._gathered.copy(), self._count, self.phase + 1

    def has_passed(self, parity):
        return self.phase % 2 != parity

    def observe(self, threads):
        self._looks[threads.ids] = self._clocks.tick()
        self._clocks.acquire(threads.ids, self._completed)


def mbarrier_at(address, threads, anywhere=False):
    blocks, rank = threads.block.cluster.blocks, address >> RANK_SHIFT
    reachable = rank < len(blocks) if anywhere else rank == threads.block.rank
    require(reachable and address in blocks[rank].mbarriers, "barrier", f"there is no mbarrier at {address:#x}")
    blocks[rank].mbarriers[address].use(threads)
    return blocks[rank].mbarriers[address]


@ptx("mbarrier.init")
def _init(statement, threads, addresses, count):
    block = threads.block
    require(1 <= count <= _LIMIT, "illegal", f"an mbarrier for {count} arrivals")
    offsets = block.shared.offsets(addresses.astype(np.int64), _BYTES, Access.WRITE)
    for address, offset, maker in zip(addresses.tolist(), offsets.tolist(), threads.ids):
        require(address not in block.mbarriers, "barrier", "an mbarrier is initialized twice")
        block.mbarriers[address] = MBarrier(block, offset, count, maker)
        block.shared.shadow.reserve(offset, _BYTES)


@ptx("mbarrier.arrive")
def _arrive(statement, threads, addresses, operand=None):
    count, expected = (1, operand) if "expect_tx" in statement else (operand or 1, 0)
    for i, (address, more_bytes) in enumerate(np.broadcast(addresses, expected)):
        one = threads[i : i + 1]
        barrier = mbarrier_at(int(address), one, anywhere="shared::cluster" in statement)
        barrier.signal(one.clocks.release(one.ids), arrivals=count, more_bytes=int(more_bytes))


@ptx("mbarrier.expect_tx")
def _expect(statement, threads, addresses, expected):
    for i, (address, more_bytes) in enumerate(np.broadcast(addresses, expected)):
        mbarrier_at(int(address), threads[i : i + 1]).signal(threads.clocks.blank(), more_bytes=int(more_bytes))


@ptx("cp.async.mbarrier.arrive")
def _arrive_after_copies(statement, threads, addresses):
    clocks = threads.clocks
    for address, chosen in threads.split(addresses):
        group = threads[chosen]
        clock = clocks.settled(group.ids) if "noinc" in statement else clocks.blank()
        if clocks.generic > clocks.threads:
            clock[0, group.ids + clocks.threads] = clocks.tick()
        mbarrier_at(address, group).signal(clock, arrivals=len(group) * ("noinc" in statement))


@ptx("mbarrier.try_wait.parity", "mbarrier.test_wait.parity")
def _wait(statement, threads, addresses, parities):
    """It gives up only when time passes, which is when nothing else can happen."""
    require(parities <= 1, "illegal", "a parity is neither 0 nor 1")
    passed, scheduler, op = np.zeros(len(threads), bool), threads.block.scheduler, threads.block.running
    for key, chosen in threads.split(addresses.astype(np.int64) * 2 + parities):
        group, parity, start = threads[chosen], key % 2, scheduler.timeouts
        barrier = mbarrier_at(key // 2, group)
        if not barrier.has_passed(parity):
            yield _blocked(barrier, parity, group, start, op)
        if barrier.has_passed(parity):
            barrier.observe(group)
            passed[chosen] = True
    return [passed]


def _blocked(barrier, parity, threads, timeouts, op):
    return Blocked(
        lambda: barrier.has_passed(parity) or threads.block.scheduler.timeouts > timeouts,
        lambda: f"{threads} wait for parity {parity} of {barrier}, in {op}",
    )


@ptx("mapa.shared::cluster")
def _map_address(statement, threads, addresses, ranks):
    return [addresses & (1 << RANK_SHIFT) - 1 | ranks << RANK_SHIFT]
