"""AMD's chips, each written as its differences from another. A warp is a wavefront, and shared memory is LDS.

Numbers are from ROCm's "GPU hardware specifications" and the ISA guides of CDNA 3 and 4 and RDNA 3 and 4. RDNA runs
wavefronts of 32 lanes, and a block has a work-group processor, which is two compute units.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.layouts.banks import Banks
from tilewright.layouts.global_access import CacheLines
from tilewright.layouts.instructions.amd.fragments import MatrixCores
from tilewright.targets.target import ComputeUnit, MmaShape, Target, Timing

_MMA = MmaShape(16, 16, 32)
_THREADS = 1024
# The lanes that `ds_read_b128` serves together are 0-3 and 20-23, and with 64 banks also 12-15 and 24-27.
_BANKS_32 = Banks(count=32, width_bytes=4, has_ldmatrix=False, wide_read_lanes=(1, 2, 20))
_BANKS_64 = replace(_BANKS_32, count=64, wide_read_lanes=(1, 2, 12, 20), write_count=32)
_FP8 = {"f8e4m3", "f8e5m2"}

GFX942 = Target(
    name="gfx942",
    capability=(0, 0),
    least_ptx=(0, 0),
    features=frozenset(),
    lanes=64,
    warpgroup_warps=4,
    threads_per_block=_THREADS,
    blocks_per_cluster=1,
    grid_limits=((2**32 - 1) // _THREADS, 65535, 65535),  # A dispatch counts the threads along each axis in 32 bits.
    registers_per_block=4 * 512 * 64,
    registers_per_thread=512,  # Half are accumulation registers, which only MFMAs, loads and stores can use.
    role_registers=range(8, 513, 8),
    shared_bytes=64 << 10,
    banks=_BANKS_32,
    cache=CacheLines(line_bytes=128, sector_bytes=64),
    tensor_map_rank=0,
    tmem_columns=0,
    tmem_least_columns=0,
    named_barriers=1,
    mbarrier_bytes=8,
    mbarrier_count_limit=0,
    mma_dtypes=frozenset({"f16", "bf16", "f32", "f64", "i8"}),  # Its fp8 is FNUZ, which the language does not have.
    warp_mma=_MMA,
    warpgroup_mma=_MMA,
    timing=Timing(
        2048, 32, special_function_cycles=16, shared_latency=64, global_latency=800, global_bytes_per_cycle=64
    ),
    compute_unit=ComputeUnit("CDNA 3", MatrixCores("mfma", 3), most_warps=32, shared_bytes=64 << 10),
)
GFX950 = replace(
    GFX942,
    name="gfx950",
    shared_bytes=160 << 10,
    banks=_BANKS_64,
    mma_dtypes=GFX942.mma_dtypes | _FP8,
    timing=replace(GFX942.timing, mma_bytes_per_cycle=4096),
    compute_unit=ComputeUnit("CDNA 4", MatrixCores("mfma", 4), most_warps=32, shared_bytes=160 << 10),
)
GFX1100 = replace(
    GFX942,
    name="gfx1100",
    lanes=32,
    registers_per_block=4 * 1536 * 32,
    registers_per_thread=256,
    role_registers=range(24, 257, 24),
    mma_dtypes=frozenset({"f16", "bf16", "i8", "u8"}),
    timing=replace(GFX942.timing, mma_bytes_per_cycle=1024, special_function_cycles=4),
    compute_unit=ComputeUnit("RDNA 3", MatrixCores("wmma", 1), most_warps=64, shared_bytes=128 << 10),
)
GFX1201 = replace(
    GFX1100,
    name="gfx1201",
    banks=replace(_BANKS_32, wide_read_lanes=()),
    mma_dtypes=GFX1100.mma_dtypes | _FP8,
    timing=replace(GFX1100.timing, mma_bytes_per_cycle=2048),
    compute_unit=ComputeUnit("RDNA 4", MatrixCores("wmma", 2), most_warps=64, shared_bytes=128 << 10),
)
CHIPS = (GFX942, GFX950, GFX1100, GFX1201)
