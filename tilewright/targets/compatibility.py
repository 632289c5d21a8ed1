"""Which of NVIDIA's GPUs run which target's code, and which target is the best for each.

The suffix of a target's name says how far its PTX reaches (PTX, ".target"):

    sm_100a    compute capability 10.0 alone
    sm_100f    10.0 and the later members of its family, such as 10.3
    sm_120     12.0 and everything later

A cubin reaches no further than its own major version. Past that, the driver refuses it and compiles the PTX.
"""

from __future__ import annotations

from tilewright.targets.nvidia import CHIPS, SM_86, SM_103F
from tilewright.targets.target import Target, Version

OUTSIDE_ITS_FAMILY = (10, 1)
"""Thor, as drivers before CUDA 13.0 number it. It is 11.0 since then, and runs no code of the family of `sm_100f`."""
_ANY = 99
"""A major or a minor version that no GPU reaches."""
_NAMES = frozenset(chip.name for chip in CHIPS)
_BORROWED = {(8, 8): SM_86, (10, 7): SM_103F}
"""GPUs with no target of their own. 8.8 has the limits of 8.6, and LLVM 22 does not know `sm_107`."""
FORMER_TARGETS: dict[Version | str, str] = {
    (8, 7): "sm_86",
    **dict.fromkeys(((10, 3), (10, 7), (11, 0)), "sm_89"),
    **dict.fromkeys(((12, 0), (12, 1)), "sm_120"),
}
"""What these GPUs got before they had targets of their own. Tuning results that were stored under it still serve."""


def is_cuda(target: Target) -> bool:
    return target.name in _NAMES


def is_family(target: Target) -> bool:
    return is_cuda(target) and target.name.endswith("f")


def newest_capability(target: Target) -> Version:
    """Of the GPUs that run a CUDA target's PTX. The oldest is the target's own."""
    if is_family(target):
        return target.capability[0], _ANY
    return target.capability if target.name.endswith("a") else (_ANY, _ANY)


def runs(capability: Version, target: Target) -> bool:
    """Whether a CUDA device runs the target's cubin or its PTX. It never runs another vendor's target."""
    if not is_cuda(target) or (is_family(target) and capability == OUTSIDE_ITS_FAMILY):
        return False
    return target.capability <= capability <= newest_capability(target)


def is_known(capability: Version) -> bool:
    return capability in _BORROWED or any(chip.capability == capability for chip in CHIPS)


def best_target(capability: Version) -> Target | None:
    """The newest target that the GPU runs, and of those the most specific. None if the GPU is too old for all."""
    if capability in _BORROWED:
        return _BORROWED[capability]
    runnable = [chip for chip in CHIPS if runs(capability, chip)]
    return max(sorted(runnable, key=newest_capability), key=lambda chip: chip.capability, default=None)
