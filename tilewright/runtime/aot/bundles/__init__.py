"""Bundles: sets of builds, compiled ahead of time into one file that runs without the compiler."""

from pathlib import Path

SUFFIX = ".twb"


def has_bundle_suffix(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX
