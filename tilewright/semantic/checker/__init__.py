"""The typed checker: from a kernel's syntax tree to its tile IR.

The checker interprets the program. It evaluates compile-time values, inlines functions, and emits ops for the rest.
Start at `values.py` for what it computes with, and `interpreter.py` for how.
"""

from tilewright.semantic.checker.constants import evaluate_constant
from tilewright.semantic.checker.kernels import instantiate

__all__ = ["evaluate_constant", "instantiate"]
