"""Differentiation: from a plain kernel's IR to the plain kernels of its backward pass, before any lowering.

| Step | Where |
|---|---|
| Find what lies on a gradient's path, and refuse what cannot | `activity.py` |
| Give every loop a count, and merge equal loads | `normal_form.py` |
| Unroll loops that read the same windows, and find the maxima that cancel | `unrolling.py`, `cancellation.py` |
| Run the kernel backwards, adding to each gradient atomically | `reverse.py`, with `checkpoints.py` and `owners.py` |
| Replace the atomics with stores or partial sums, where that is proved | `accumulation.py`, with `footprints.py` |
| Or with kernels of their own | `exchange.py`, with `contributions.py`, `owned_sums.py` and `windows.py` |
| Print the kernels as a file, which is compiled like any other | `programs.py` |

Each op's own derivative is a method of its class in `semantic/ir/ops/`.
"""

from tilewright.semantic.gradients.context import Strategy
from tilewright.semantic.gradients.plans import Plan, Request, differentiate

__all__ = ["Plan", "Request", "Strategy", "differentiate"]
