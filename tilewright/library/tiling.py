"""The public names of `matmul`'s tile model, which is in `matmuls/tiling.py`."""

from tilewright.library.matmuls.tiling import Costs, Pair, Tiling

__all__ = ["Costs", "Pair", "Tiling"]
