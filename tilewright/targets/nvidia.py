"""NVIDIA's chips, each written as its differences from an earlier one.

Numbers are from the CUDA C++ Programming Guide, "Technical Specifications per Compute Capability", unless a comment
names a section of that guide or of the PTX manual. Features are from each PTX instruction's "Target ISA Notes".
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.layouts.banks import Banks
from tilewright.layouts.global_access import CacheLines
from tilewright.targets.target import Feature, MmaShape, Target, Timing

LEAST_CUDA, LEAST_DRIVER, LEAST_DRIVER_PTX = (12, 0), 525, (8, 0)
"""The oldest driver that is supported: its version of CUDA, its own number, and the newest PTX that it reads."""
TENSOR_MAP_BYTES = 128
"""The size of the driver's `CUtensorMap`."""
MMA = MmaShape(16, 8, 32)  # PTX, "Warp Level Matrix Multiply-Accumulate Instructions: Matrix Shape"
WGMMA = MmaShape(64, 8, 32)  # PTX, "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions: Matrix Shape"

SM_80 = Target(
    name="sm_80",
    capability=(8, 0),
    least_ptx=(7, 0),  # PTX, ".target"
    features=frozenset({Feature.PTX, Feature.ROLES, Feature.ASYNC_COPY, Feature.MBARRIERS}),
    lanes=32,
    warpgroup_warps=4,  # PTX, "Warpgroup"
    threads_per_block=1024,
    blocks_per_cluster=8,  # Guide, "Thread Block Clusters"
    grid_limits=(2**31 - 1, 65535, 65535),
    registers_per_block=65536,
    registers_per_thread=255,
    role_registers=range(24, 257, 8),  # PTX, "setmaxnreg"
    shared_bytes=163 << 10,
    banks=Banks(count=32, width_bytes=4),  # Guide, "Compute Capability 5.x: Shared Memory"
    cache=CacheLines(line_bytes=128, sector_bytes=32),  # Guide, "Compute Capability 5.x: Global Memory"
    tensor_map_rank=5,  # PTX, "Tensor Dimension, size and format"
    tmem_columns=512,  # PTX, "Tensor Memory"
    tmem_least_columns=32,  # PTX, "Tensor Memory Allocation"
    named_barriers=16,  # PTX, "bar, barrier"
    mbarrier_bytes=8,  # PTX, "Size and alignment of mbarrier object"
    mbarrier_count_limit=2**20 - 1,  # PTX, "Contents of the mbarrier object"
    mma_dtypes=frozenset({"f16", "bf16", "f32", "f64", "i8", "u8"}),
    warp_mma=MMA,
    warpgroup_mma=WGMMA,
    timing=Timing(
        2048, 32, special_function_cycles=8, shared_latency=30, global_latency=800, global_bytes_per_cycle=64
    ),
)
SM_75 = replace(
    SM_80,
    name="sm_75",
    capability=(7, 5),
    least_ptx=(6, 3),
    features=SM_80.features - {Feature.ASYNC_COPY, Feature.MBARRIERS},
    shared_bytes=64 << 10,
    mma_dtypes=frozenset({"f16", "i8", "u8"}),
    timing=replace(SM_80.timing, mma_bytes_per_cycle=1024, global_bytes_per_cycle=32),
)
SM_86 = replace(SM_80, name="sm_86", capability=(8, 6), least_ptx=(7, 1), shared_bytes=99 << 10)
SM_87 = replace(SM_80, name="sm_87", capability=(8, 7), least_ptx=(7, 4))
_ADA = SM_86.features | {Feature.FP8_CASTS}
_WITH_FP8 = SM_80.mma_dtypes | {"f8e4m3", "f8e5m2"}
SM_89 = replace(SM_86, name="sm_89", capability=(8, 9), least_ptx=(7, 8), features=_ADA, mma_dtypes=_WITH_FP8)
_HOPPER = _ADA | {Feature.TMA, Feature.WGMMA, Feature.CLUSTERS, Feature.STMATRIX, Feature.SETMAXNREG}
_BLACKWELL = _HOPPER - {Feature.WGMMA} | {Feature.TCGEN05, Feature.TCGEN05_INTEGERS}
SM_90A = replace(
    SM_89,
    name="sm_90a",
    capability=(9, 0),
    least_ptx=(8, 0),
    features=_HOPPER,
    shared_bytes=227 << 10,
    timing=replace(SM_80.timing, mma_bytes_per_cycle=4096, mma_latency=64),
)
SM_100A = replace(
    SM_90A,
    name="sm_100a",
    capability=(10, 0),
    least_ptx=(8, 6),
    features=_BLACKWELL,
    timing=replace(SM_90A.timing, mma_bytes_per_cycle=8192, mma_latency=128),
)
SM_100F = replace(SM_100A, name="sm_100f", least_ptx=(8, 8), features=_BLACKWELL - {Feature.TCGEN05_INTEGERS})
SM_103A = replace(SM_100F, name="sm_103a", capability=(10, 3))
SM_103F = replace(SM_103A, name="sm_103f")
SM_110A = replace(SM_100A, name="sm_110a", capability=(11, 0), least_ptx=(9, 0))
SM_110F = replace(SM_110A, name="sm_110f", features=SM_100F.features)
_CONSUMER_BLACKWELL = _HOPPER - {Feature.WGMMA, Feature.SETMAXNREG}
SM_120 = replace(SM_89, name="sm_120", capability=(12, 0), least_ptx=(8, 7), features=_CONSUMER_BLACKWELL)
SM_120A = replace(SM_120, name="sm_120a", features=_CONSUMER_BLACKWELL | {Feature.SETMAXNREG})
SM_120F = replace(SM_120A, name="sm_120f", least_ptx=(8, 8))
SM_121A = replace(SM_120F, name="sm_121a", capability=(12, 1))
SM_121F = replace(SM_121A, name="sm_121f")
_WITH_TENSOR_MEMORY = (SM_100A, SM_100F, SM_103A, SM_103F, SM_110A, SM_110F)
_CONSUMER = (SM_120, SM_120A, SM_120F, SM_121A, SM_121F)
CHIPS = (SM_75, SM_80, SM_86, SM_87, SM_89, SM_90A, *_WITH_TENSOR_MEMORY, *_CONSUMER)
"""The oldest comes first. `compatibility.py` says which GPUs run each."""
