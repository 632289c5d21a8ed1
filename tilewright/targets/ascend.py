"""Ascend's NPUs. Their back end starts from the checked program, so only the checker reads this target."""

from __future__ import annotations

from dataclasses import replace

from tilewright.targets.nvidia import SM_100A
from tilewright.targets.target import Feature

ASCEND = replace(SM_100A, name="ascend910b", features=frozenset(Feature))
"""It has a GPU's limits, and lets every op through, so that the back end can name all those that it lacks."""
