"""Families of builds, compiled ahead of time into one file that runs with no compiler."""

from pathlib import Path

SUFFIX = ".twb"


def has_bundle_suffix(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX
