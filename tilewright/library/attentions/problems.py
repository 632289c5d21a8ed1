"""Checks a call, and describes it in the terms of the kernels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape, show
from tilewright.library.attentions.keywords import ARRAYS, PAGING, SCALES, CallOptions
from tilewright.library.common.operands import Operand, TargetMachine, Typed, dtype_named, permuted, viewed
from tilewright.library.common.operations import Call
from tilewright.runtime.frameworks.arrays import ArrayInfo
from tilewright.semantic.ir.dtypes import BF16, BOOL, DTYPES, F16, F32, I32, DType

Operands = Mapping[str, Operand | None]
FLOATS = (F16, BF16, F32)
FP8 = (DTYPES["f8e4m3"], DTYPES["f8e5m2"])
ALIGNMENTS = ("top_left", "bottom_right")
LAYOUTS = ("bhsd", "bshd")
LARGEST_HEAD = 256
UNBOUNDED = 1 << 29
"""Every sequence is shorter than this, so that sums of three positions fit in `i32`."""
_ROOMY_BYTES = 128 << 10
"""With less shared memory than this, the stages of 64 wide keys and values do not fit beside the queries."""
_SCANT_BYTES = 64 << 10
"""With no more than this, the widest heads need smaller tiles again."""


@dataclass(frozen=True)
class Problem:
    machine: TargetMachine
    q: Operand
    k: Operand
    v: Operand
    """These three are `[batch, heads, length, dim]`, whatever the call's `layout`."""
    options: CallOptions
    result: DType
    sequences: int
    page: int
    """The number of keys in a page, or 0 if they are not paged."""
    views: dict[str, ArrayInfo]
    """The other tensors, by the kernels' names for them."""
    scalars: dict[str, float]

    @property
    def packed(self) -> bool:
        return "q_starts" in self.views

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k.shape[1]

    @property
    def head_size(self) -> int:
        return max(self.q.shape[3], self.v.shape[3])

    @property
    def is_cramped(self) -> bool:
        return self.head_size > 64 and self.machine.target.shared_bytes < _ROOMY_BYTES

    @property
    def has_scant_memory(self) -> bool:
        return self.machine.target.shared_bytes <= _SCANT_BYTES

    @property
    def repeats_operands(self) -> bool:
        """Whether both halves of a warp hold an MMA's operands, which then take twice the registers."""
        cores = self.machine.target.matrix_cores
        return cores is not None and cores.repeats_operands

    @property
    def lacks_mma(self) -> bool:
        """Whether a GPU takes the products as multiply-adds. fp8 is multiplied as `f16`."""
        dtype = F16 if self.q.dtype.is_fp8 else self.q.dtype
        return not self.machine.is_cpu and (dtype is F32 or dtype.name not in self.machine.target.mma_dtypes)

    @property
    def folded(self) -> bool:
        """Whether a logit is only the score `q.k` times a positive number."""
        changed = self.views.keys() & {"bias", "slopes", "q_scale", "k_scale"} or self.options.softcap
        return not changed and 2.0**-64 < self.scalars["scale"] < 2.0**64

    @property
    def score_mods(self) -> bool:
        """Whether the scores get more than a scale and the softmax, which takes more registers."""
        return not self.folded or bool(self.options.dropout) or "mask" in self.views

    @property
    def statics(self) -> dict[str, object]:
        return {"FOLDED": self.folded, "CAPPED": bool(self.options.softcap), "DROPS": bool(self.options.dropout)}

    @property
    def typical_queries(self) -> int:
        return self.q.shape[2] // (self.sequences if self.packed else 1)

    @property
    def typical_keys(self) -> int:
        """The number of keys in one sequence, as far as the shapes tell."""
        if self.page:
            return self.page * math.prod(self.views["table"].shape) // max(self.sequences, 1)
        return self.k.shape[2] // (self.sequences if self.packed else 1)

    def tiles(self, operand: Operand, size: int) -> int:
        """The number of tiles for one head of one entry of the batch."""
        return tile_count(operand.shape[2], size, self.sequences if self.packed else None)


def tile_count(rows: int, size: int, packed_sequences: int | None) -> int:
    """The number of tiles, as `locate` in `sequences.tile` numbers them."""
    return -(-rows // size) if packed_sequences is None else rows // size + packed_sequences


def checked_heads(call: Call) -> tuple[Typed, Typed, Typed]:
    """`q`, `k` and `v`, with their heads as the second axis."""
    order = axis_order(call.layout)
    for x in (call.q, call.k, call.v):
        check_heads(x, order)
    q, k, v = (Typed(x.name, x.dtype, tuple(x.shape[axis] for axis in order)) for x in (call.q, call.k, call.v))
    paged = any(getattr(call, name) for name in PAGING)
    dtypes = (q.dtype,) if q.dtype in FP8 else (q.dtype, *FP8)
    call.k.expect(dtypes, ((k if paged else q).shape[0], *call.k.shape[1:3], q.shape[3]))
    call.v.expect((k.dtype,), (*call.k.shape[:3], v.shape[3]))
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise LaunchError(f"the {q.shape[1]} heads of `q` do not divide among the {k.shape[1]} heads of `k`")
    return q, k, v


def check_bias_and_mask(bias: Typed | None, mask: Typed | None) -> None:
    if bias and bias.dtype is BOOL:
        raise LaunchError("`bias` is added to the logits, so it must be a float; pass booleans as `mask=`")
    if mask and mask.dtype is not BOOL:
        hint = "; pass what is to be added to the logits as `bias=`" if mask.dtype.is_float else ""
        raise LaunchError(f"`mask` must be bool, True where a query may see a key, and is {mask.dtype}{hint}")
    if bias:
        bias.expect(FLOATS)


def axis_order(layout: str) -> tuple[int, ...]:
    """Where the batch, the heads, the length and the head's elements are among the axes."""
    if layout not in LAYOUTS:
        raise LaunchError(f"`layout` is {' or '.join(map(repr, LAYOUTS))}, not {layout!r}")
    return tuple(map(layout.index, LAYOUTS[0]))


def heads_first(x: Operand, layout: str) -> Operand:
    return Operand.of(x.name, permuted(x.info, axis_order(layout)))


def result_dtype(call: Call) -> DType:
    own = call.q.dtype
    result = dtype_named("dtype", call.dtype) if call.dtype is not None else BF16 if own in FP8 else own
    if result not in FLOATS:
        raise LaunchError(f"`dtype` must be f16, bf16 or f32, not {result}")
    return result


def problem_of(call: Call, machine: TargetMachine) -> Problem:
    """The call has passed `checked_heads` and `check_bias_and_mask`."""
    operands, options = vars(call), CallOptions(*(getattr(call, name) for name in CallOptions._fields))
    q, k, v = (heads_first(operands[name], call.layout) for name in "qkv")
    for x in (q, k, v):
        check_sizes(x)
    present = {name: operands[name] for name in ARRAYS if operands[name]}
    paged = bool(present.keys() & set(PAGING))
    views, (batch, heads, queries, size) = dict[str, ArrayInfo](), q.shape
    sequences = sequence_count(q, present.get("q_starts"))
    if paged:
        views |= page_views(operands, k, sequences)
    if ("k_starts" in present) != ("q_starts" in present and not paged):
        raise LaunchError("`q_starts` and `k_starts` go together, except that pages take the place of `k_starts`")
    for name in present.keys() & {"q_starts", "k_starts"}:
        present[name].expect((I32,), (sequences + 1,))
        views[name] = present[name].info
    for name in ("bias", "mask"):
        if operand := present.get(name):
            width = operand.shape[-1] if paged and operand.shape[-1:] > (1,) else UNBOUNDED if paged else k.shape[2]
            views[name] = broadcast(operand, (batch, heads, queries, width))
    for name, kernel_name, shape in (
        ("alibi", "slopes", (sequences, heads)),
        ("sinks", "sinks", (heads,)),
        *((name, name, (sequences, x.shape[1])) for name, x in zip(SCALES, (q, k, v))),
    ):
        if operand := present.get(name):
            operand.expect((F32,))
            views[kernel_name] = broadcast(operand, shape)
    same_starts = "k_starts" in views and views["q_starts"] == views["k_starts"]
    equal = same_starts or (not paged and "q_starts" not in views and queries == k.shape[2])
    scalars = _window(options, equal, "slopes" in views) | _numbers(options, size)
    return Problem(machine, q, k, v, options, result_dtype(call), sequences, k.shape[2] if paged else 0, views, scalars)


def check_heads(x: Typed, order: tuple[int, ...]) -> None:
    x.expect((*FLOATS, *FP8))
    if len(x.shape) != 4:
        axes = show(("batch", "heads", "length", "dim")[axis] for axis in order)
        raise LaunchError(f"`{x.name}` must be {axes}, and has the shape {show(x.shape)}")


def check_sizes(x: Operand) -> None:
    """These wait for the plan, since a trace would turn each into a condition on its symbols."""
    if not 0 < x.shape[3] <= LARGEST_HEAD:
        raise LaunchError(f"a head has 1 to {LARGEST_HEAD} elements, and those of `{x.name}` have {x.shape[3]}")
    if x.shape[2] >= UNBOUNDED:
        raise LaunchError(f"`{x.name}` has a length of {x.shape[2]:,}, and the limit is {UNBOUNDED - 1:,}")


def sequence_count(x: Operand, starts: Operand | None) -> int:
    if starts is None:
        return x.shape[0]
    starts.expect((I32,))
    if len(starts.shape) != 1 or starts.shape[0] < 2:
        raise LaunchError(f"`{starts.name}` must hold each sequence's start and the last one's end")
    if x.shape[0] != 1:
        raise LaunchError(f"packed sequences are one entry of a batch, and `{x.name}` has {x.shape[0]}")
    return starts.shape[0] - 1


def page_views(operands: Operands, k: Operand, sequences: int) -> dict[str, ArrayInfo]:
    lengths, table, indices, starts = (operands[name] for name in PAGING)
    if not lengths or bool(table) == bool(indices) or bool(indices) != bool(starts):
        raise LaunchError("pages need `lengths`, and either `block_table` or both `page_indices` and `page_starts`")
    if k.shape[2] == 0:
        raise LaunchError(f"a page must hold a key, and those of `{k.name}` hold none")
    lengths.expect((I32,), (sequences,))
    if table:
        table.expect((I32,), (sequences, table.shape[-1] if table.shape else 1))
        return {"lengths": lengths.info, "table": table.info}
    assert indices and starts
    indices.expect((I32,), (math.prod(indices.shape),))
    starts.expect((I32,), (sequences + 1,))
    return {"lengths": lengths.info, "table": broadcast(indices, (1, *indices.shape)), "page_starts": starts.info}


def broadcast(operand: Operand, shape: Shape) -> ArrayInfo:
    missing = len(shape) - len(operand.shape)
    if missing < 0 or any(own not in (1, wanted) for own, wanted in zip(operand.shape, shape[missing:])):
        raise LaunchError(f"`{operand.name}` has the shape {show(operand.shape)}, and must broadcast to {show(shape)}")
    return viewed(operand.info, shape, (0,) * missing + operand.info.strides)


def _window(options: CallOptions, equal_lengths: bool, has_alibi: bool) -> dict[str, float]:
    causal, align, both = options.causal, options.align, " or ".join(map(repr, ALIGNMENTS))
    if causal not in (False, True, *ALIGNMENTS):
        raise LaunchError(f"`causal` is False, True, {both}, not {causal!r}")
    if align not in (None, *ALIGNMENTS):
        raise LaunchError(f"`align` is {both}, not {align!r}")
    if isinstance(causal, str):
        if align not in (None, causal):
            raise LaunchError(f"`causal` is {causal!r}, and `align` is {align!r}")
        align = causal
    if align is None and not equal_lengths and (causal or options.window is not None or has_alibi):
        what, keyword = ("causal=True", "causal") if causal else ("alibi" if has_alibi else "window", "align")
        raise LaunchError(
            f"`{what}` is ambiguous unless queries and keys have equal lengths; set `{keyword}` to {both}"
        )
    sides = (None, None) if options.window is None else options.window
    is_pair = isinstance(sides, tuple) and len(sides) == 2
    if not is_pair or not all(side is None or (isinstance(side, Integral) and side >= 0) for side in sides):
        raise LaunchError(f"`window` is (left, right), each at least 0 or None for no limit, not {options.window!r}")
    left, right = (UNBOUNDED if side is None else min(int(side), UNBOUNDED) for side in sides)
    return {"left": left, "right": 0 if causal else right, "from_end": int(align == "bottom_right")}


def _numbers(options: CallOptions, size: int) -> dict[str, float]:
    scale, cap, rate = size**-0.5 if options.scale is None else options.scale, options.softcap or 0.0, options.dropout
    if not (isinstance(scale, Real) and abs(float(scale)) <= F32.largest):
        raise LaunchError(f"`scale` must be a finite `f32`, not {scale!r}")
    if not (isinstance(cap, Real) and 0 <= float(cap) <= F32.largest):
        raise LaunchError(f"`softcap` must be a positive, finite `f32`, not {cap!r}")
    if not (isinstance(rate, Real) and 0 <= rate < 1):
        raise LaunchError(f"`dropout` must be at least 0 and less than 1, not {rate!r}")
    return {"scale": float(scale), "cap": float(cap), "rate": float(rate)}
