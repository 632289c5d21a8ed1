"""The chips that kernels are compiled for. To add one, write its `Target` in its vendor's module and list it there."""

from __future__ import annotations

from tilewright.targets import amd, nvidia
from tilewright.targets.target import Feature, Target, Version, dotted

__all__ = ["DEFAULT_TARGET", "TARGETS", "Feature", "Target", "Version", "dotted", "targets_with", "usual_target"]

TARGETS = {target.name: target for target in (*nvidia.CHIPS, *amd.CHIPS)}
DEFAULT_TARGET = TARGETS["sm_90a"]


def usual_target(lanes: int) -> Target:
    """The target that a layout of so many lanes is taken to be for, where none is chosen."""
    return next((target for target in (DEFAULT_TARGET, *TARGETS.values()) if target.lanes == lanes), DEFAULT_TARGET)


def targets_with(feature: Feature) -> list[str]:
    return [name for name, target in TARGETS.items() if target.has(feature)]
