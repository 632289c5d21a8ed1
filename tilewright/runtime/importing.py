"""`import kernels`, for a file `kernels.tile` on Python's path."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import ModuleType
from typing import Any

from tilewright.runtime.modules import Module


class TileFinder:
    """Both finder and loader. It comes after Python's own finders, so it never hides a Python module."""

    def __init__(self, load: Callable[[str], Module]) -> None:
        self._load = load

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        loader: Any = self
        for folder in sys.path if path is None else path:
            if isinstance(folder, str) and os.path.isfile(file := os.path.join(folder, f"{name.split('.')[-1]}.tile")):
                return spec_from_file_location(name, os.path.abspath(file), loader=loader)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        kernels = {kernel.name: kernel for kernel in self._load(module.__spec__.origin)}
        vars(module).update(kernels, __all__=list(kernels))


def install(load: Callable[[str], Module]) -> None:
    if not any(isinstance(finder, TileFinder) for finder in sys.meta_path):
        sys.meta_path.append(TileFinder(load))
