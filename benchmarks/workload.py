"""What a benchmark is made of: our calls, their peers, and a check of the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

import tilewright as tw

EXAMPLES = Path(__file__).parents[1] / "examples"
_CHECKED_ROWS = 512

Call = Callable[[], Any]
Check = Callable[[Call], None]
"""Makes the call, and raises `AssertionError` if its result is wrong."""


@dataclass(frozen=True)
class Workload:
    name: str
    work: float | None
    """What one call does, so that this over its seconds is in `unit`. With None, the figure is its microseconds."""
    unit: str
    ours: Mapping[str, Call]
    """By kernel, and each gets a row. If `choices_of` is set, by tile choice."""
    peers: Mapping[str, Call]
    check: Check
    checks_peers: bool = False
    choices_of: str | None = None
    """The kernel that all of `ours` call. Only the fastest right one gets a row."""


Suites = Mapping[str, Sequence[Callable[[], Workload]]]
"""A workload is made when its turn comes, so that only one workload's tensors are alive."""


@dataclass(frozen=True)
class Writes:
    """An elementwise check of calls that write to `output`. The reference gives some of its rows at a time."""

    output: torch.Tensor
    reference: Callable[[slice], torch.Tensor]
    rtol: float = 0.0
    atol: float = 0.0

    def __call__(self, call: Call) -> None:
        self.output.fill_(float("nan"))
        call()
        _assert_rows_close(self.output, self.reference, self.rtol, self.atol)


@dataclass(frozen=True)
class Returns:
    """An elementwise check of calls that allocate their result."""

    dtype: torch.dtype
    rows: int
    reference: Callable[[slice], torch.Tensor]
    rtol: float = 0.0
    atol: float = 0.0

    def __call__(self, call: Call) -> None:
        found = torch.atleast_1d(call())
        assert (found.dtype, len(found)) == (self.dtype, self.rows), f"it gave {len(found)} rows of {found.dtype}"
        _assert_rows_close(found, self.reference, self.rtol, self.atol)


@dataclass(frozen=True)
class WithinNorm:
    """Bounds the norm of each result's error, relative to the norm of its reference."""

    reference: Call
    """Like the calls, it returns a tensor or a sequence of them."""
    tolerance: float
    dims: tuple[int, ...] | None = None
    """What each norm is taken over. By default the whole tensor."""

    def __call__(self, call: Call) -> None:
        results = ([x] if isinstance(x, torch.Tensor) else x for x in (call(), self.reference()))
        for found, wanted in zip(*results, strict=True):
            wanted = wanted.double()
            difference = found.double().reshape(wanted.shape) - wanted
            errors, sizes = (torch.linalg.vector_norm(x, dim=self.dims) for x in (difference, wanted))
            error = (errors / sizes).max().item()
            assert error <= self.tolerance, f"it is wrong by {error:.3g} of the norm"


def _assert_rows_close(found: torch.Tensor, reference: Callable[[slice], Any], rtol: float, atol: float) -> None:
    step = max(_CHECKED_ROWS, len(found) // 64)
    for rows in (slice(start, start + step) for start in range(0, len(found), step)):
        torch.testing.assert_close(found[rows].double(), reference(rows).double(), rtol=rtol, atol=atol)


def application(
    kernel: str,
    name: str,
    ours: Mapping[str, Call],
    peers: Mapping[str, Call],
    reference: Call,
    tolerance: float = 1e-2,
) -> Workload:
    """A few tile choices of a kernel. Every call returns its results, and those of the peers are checked too."""
    check = WithinNorm(cache(reference), tolerance)
    return Workload(name, None, "us", ours, peers, check, checks_peers=True, choices_of=kernel)


@cache
def example(name: str) -> tw.Module:
    return tw.load(EXAMPLES / f"{name}.tile")


def randn(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)
