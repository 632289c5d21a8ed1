"""The GPUs that kernels are compiled for. To add one, write its `Target` in its vendor's module and list it there."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.targets import amd, compatibility, nvidia
from tilewright.targets.target import Feature, Target, Version, dotted

__all__ = ["DEFAULT_TARGET", "TARGETS", "Feature", "Target", "Version", "advice_on_targets", "dotted", "usual_target"]

TARGETS = {target.name: target for target in (*nvidia.CHIPS, *amd.CHIPS)}
DEFAULT_TARGET = TARGETS["sm_90a"]


def usual_target(lanes: int) -> Target:
    """The target that a layout of so many lanes is taken to be for, where none is chosen."""
    return next((target for target in (DEFAULT_TARGET, *TARGETS.values()) if target.lanes == lanes), DEFAULT_TARGET)


def advice_on_targets(lacking: Target, suits: Callable[[Target], bool], instead: str = "") -> str:
    """The help for a kernel that needs what only some targets have. `instead` says how to do without it."""
    gpu = lacking.chosen_for
    suiting = [target for target in (nvidia.CHIPS if isinstance(gpu, tuple) else TARGETS.values()) if suits(target)]
    if isinstance(gpu, str):
        names = [target.name for target in suiting if target.name == gpu]
    else:
        names = [target.name for target in suiting if not gpu or compatibility.runs(gpu, target)]
    if (gpu and not names) or lacking.is_amd:
        instead = instead or "write it with plain `load`, `store` and `dot`"
    if gpu and not names:
        simulate = f", or simulate the kernel with `--target {suiting[0].name}`" if suiting else ""
        chip = gpu if isinstance(gpu, str) else f"compute capability {dotted(gpu)}"
        return f"this GPU ({chip}) lacks the feature; {instead}{simulate}"
    return f"{instead and f'{instead}, or '}compile for one of {', '.join(names)}"
