"""The record that describes a chip. Whatever differs between chips is a field of `Target`."""

from __future__ import annotations

from dataclasses import field
from enum import Enum

from tilewright.lang.records import record
from tilewright.layouts.banks import Banks
from tilewright.layouts.global_access import CacheLines
from tilewright.layouts.instructions.amd.fragments import MatrixCores

Version = tuple[int, int]


class Feature(Enum):
    """Something that only some chips have. The value names it in messages."""

    TMA = "TMA"
    WGMMA = "`wgmma`"
    TCGEN05 = "tensor memory"
    TCGEN05_INTEGERS = "`tcgen05_mma` of integers"
    CLUSTERS = "clusters"
    STMATRIX = "`stmatrix`"
    SETMAXNREG = "a register count for each role"
    FP8_CASTS = "fp8 conversions"
    ASYNC_COPY = "`copy_async`"
    MBARRIERS = "mbarriers"
    ROLES = "roles"
    PTX = "PTX"


@record
class MmaShape:
    """The smallest M, N and K of an MMA instruction. K is in bytes, so that one shape serves every dtype."""

    rows: int
    columns: int
    depth_bytes: int

    def divides(self, rows: int, columns: int, depth_bytes: int) -> bool:
        return rows % self.rows == columns % self.columns == depth_bytes % self.depth_bytes == 0


@record
class Timing:
    """Rough figures for one multiprocessor, in cycles. The scheduler ranks its candidates by them."""

    mma_bytes_per_cycle: int
    """The tensor cores' multiply-adds in a cycle, times the bytes of an operand's element."""
    mma_latency: int
    special_function_cycles: int
    """How long a warp's `exp2` or reciprocal keeps its unit busy."""
    shared_latency: int
    global_latency: int
    global_bytes_per_cycle: int


@record
class ComputeUnit:
    """What an AMD chip has in place of a multiprocessor. The limits are for all the blocks that share one."""

    architecture: str
    matrix_cores: MatrixCores
    most_warps: int
    shared_bytes: int

    @property
    def is_rdna(self) -> bool:
        return self.architecture.startswith("RDNA")


@record
class Target:
    """A field that describes a `Feature` applies only if the chip has that feature."""

    name: str
    capability: Version
    least_ptx: Version
    """The version of PTX that introduced the chip."""
    features: frozenset[Feature]

    lanes: int
    """Threads per warp."""
    warpgroup_warps: int
    threads_per_block: int
    blocks_per_cluster: int
    grid_limits: tuple[int, int, int]

    registers_per_block: int
    registers_per_thread: int
    role_registers: range
    """The counts per thread that a role may ask for. The step is the unit in which registers are allocated."""

    shared_bytes: int
    """The most shared memory that one block may ask for."""
    banks: Banks
    cache: CacheLines
    tensor_map_rank: int
    """The most dimensions that a tensor copied by TMA may have."""
    tmem_columns: int
    tmem_least_columns: int
    """A block allocates a power of two of columns of tensor memory, and at least this many."""

    named_barriers: int
    mbarrier_bytes: int
    mbarrier_count_limit: int
    """The most arrivals, and the most bytes, that one phase of an mbarrier can expect."""

    mma_dtypes: frozenset[str]
    """The names of the operand dtypes that `mma` takes. `f32` stands for tf32."""
    warp_mma: MmaShape
    warpgroup_mma: MmaShape
    timing: Timing
    compute_unit: ComputeUnit | None = None
    """Only AMD's chips have one. They have no `capability` and no PTX."""

    chosen_for: Version | str | None = field(default=None, compare=False)
    """The compute capability or AMD's name of the GPU present, if the user left the target to it. Only for advice."""

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    @property
    def is_amd(self) -> bool:
        return self.compute_unit is not None

    @property
    def matrix_cores(self) -> MatrixCores | None:
        return self.compute_unit.matrix_cores if self.compute_unit else None

    def occupancy(self, threads: int, registers: int, shared_bytes: int) -> int:
        """For an AMD chip: how many warps of such a kernel fit on each SIMD. A compute unit takes whole blocks."""
        assert (unit := self.compute_unit)
        simds, warps, step = self.warpgroup_warps, threads // self.lanes, self.role_registers.step
        by_registers = self.registers_per_block // self.warpgroup_threads // (-(-max(1, registers) // step) * step)
        blocks = min(min(unit.most_warps, by_registers * simds) // warps, unit.shared_bytes // max(1, shared_bytes))
        return -(-blocks * warps // simds)

    @property
    def warps_per_block(self) -> int:
        return self.threads_per_block // self.lanes

    @property
    def warpgroup_threads(self) -> int:
        return self.lanes * self.warpgroup_warps

    @property
    def is_ampere_or_later(self) -> bool:
        return self.capability >= (8, 0)

    @property
    def is_hopper_or_later(self) -> bool:
        return self.capability >= (9, 0)

    def __hash__(self) -> int:
        """A target is part of the key of every build, so hashing it must be cheap."""
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<target {self.name}>"


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
