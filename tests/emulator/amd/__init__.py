"""Models of what AMD's back end emits: LLVM's own memory instructions, and the `llvm.amdgcn` intrinsics.

They follow AMD's ISA guides, its matrix instruction calculator, and LLVM's "User Guide for AMDGPU Backend".
"""

from emulator.amd import accesses, lanes, ordering, products  # noqa: F401
from emulator.amd.decoding import decode

__all__ = ["decode"]
