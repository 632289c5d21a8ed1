"""Row-major copies, for arrays whose leading axes cannot be flattened to one without a copy."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.library.common.launches import Prepared, PreparedLaunch, Run
from tilewright.library.common.operands import Array, Operand, as_rows, dense, viewed
from tilewright.runtime.frameworks.arrays import ArrayInfo

_RANK = 4


def _prepare(x: Operand, y: Operand | None) -> Run:
    views = x.info, dense(x.dtype, *x.shape)
    if len(x.shape) > _RANK:

        def one_by_one(x: Array, y: Array) -> None:
            for source, target in zip(x, y):
                _copy(source, target)

        return one_by_one
    missing = _RANK - len(x.shape)
    source, target = (viewed(view, (1,) * missing + view.shape, (0,) * missing + view.strides) for view in views)
    return PreparedLaunch("common.copy.copy", {}, x=source, y=target)


_prepared = Prepared(_prepare, "x", "y")


def _copy(x: Array, y: Array) -> None:
    """Copies `x` to `y`, which is row-major and newly allocated."""
    _prepared((x, y))(x, y)


def copier(x: Operand) -> Callable[[Array], Array]:
    allocate = x.allocator(x.dtype, x.shape)

    def copied(array: Array) -> Array:
        _copy(array, result := allocate())
        return result

    return copied


def rows_of(x: Operand, kept: int = 1) -> tuple[ArrayInfo, Callable[[Array], Array]]:
    """A view as in `as_rows`, and a function that gives the array under that view: the operand itself, or a copy."""
    if view := as_rows(x.info, kept):
        return view, lambda array: array
    view = as_rows(dense(x.dtype, *x.shape), kept)
    assert view is not None
    return view, copier(x)
