"""The chips that kernels are compiled for. To add one, write its `Target` in its vendor's module and list it there."""

from __future__ import annotations

from tilewright.targets import nvidia
from tilewright.targets.target import Feature, Target, Version, dotted

__all__ = ["DEFAULT_TARGET", "TARGETS", "Feature", "Target", "Version", "dotted", "targets_with"]

TARGETS = {target.name: target for target in nvidia.CHIPS}
DEFAULT_TARGET = TARGETS["sm_90a"]


def targets_with(feature: Feature) -> list[str]:
    return [name for name, target in TARGETS.items() if target.has(feature)]
