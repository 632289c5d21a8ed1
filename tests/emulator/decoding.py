"""From an MLIR module to plain Python, which is much quicker to walk. Every value gets a number."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from mlir import ir

from emulator import floats
from emulator.arithmetic import PURE
from emulator.faults import require
from emulator.ptx_text import parse
from emulator.values import MLIR_TYPES


@dataclass(slots=True)
class Op:
    name: str
    operands: list
    results: list
    types: list
    """A dtype for each scalar result, and a length and a dtype for a vector."""
    source: Any
    regions: list = ()
    compute: Any = None
    """For a pure op."""
    detail: Any = None
    """The value of a constant, or the parsed text of inline PTX."""
    begins_store: bool = False
    """It is the first of the `st` instructions that one `store` in the source became."""

    def attribute(self, name):
        return self.source.attributes[name]

    def __str__(self):
        text = self.attribute("asm_string").value if self.name == "llvm.inline_asm" else self.name
        text = " ".join(text.split())
        return f"`{text[:110]}{'...' * (len(text) > 110)}` at {self.source.location}"


@dataclass
class Region:
    arguments: list
    ops: list
    results: list
    """The operands of its terminator."""


@dataclass
class Kernel:
    module: ir.Module
    """The ops point into it."""
    cluster: tuple
    most_threads: int
    registers: int | None
    body: Region = None
    statements: list = field(default_factory=list)
    """Of all its inline PTX."""
    lanes: int = 32
    chip: Any = None
    """Only for AMD's, as are the smallest access to LDS and the size that the module declares for it."""
    cell_bytes: int | None = None
    static_bytes: int | None = None

    def uses(self, prefix):
        return [statement for statement in self.statements if statement.name.startswith(prefix)]


def decode(module):
    ops = module.body.operations[0].regions[0].blocks[0].operations
    (function,) = (op for op in ops if "nvvm.kernel" in op.attributes)
    attributes = function.attributes
    cluster = tuple(attributes["nvvm.cluster_dim"]) if "nvvm.cluster_dim" in attributes else (1, 1, 1)
    registers = attributes["nvvm.maxnreg"].value if "nvvm.maxnreg" in attributes else None
    kernel = Kernel(module, cluster, attributes["nvvm.maxntid"][0], registers)
    kernel.body = Decoder(kernel).region(function.regions[0])
    return kernel


def _mark_stores(ops):
    place = None
    for op in ops:
        if op.name == "llvm.inline_asm" and any(x.parts[0] == "st" for x in op.detail.statements):
            op.begins_store, place = place is None or op.source.location != place, op.source.location
        elif op.name.startswith(("llvm.inline_asm", "nvvm.", "scf.")):
            place = None


def _may_contract(source, *names):
    found = isinstance(source, (ir.Operation, ir.OpView)) and source.operation.name in names
    return found and "contract" in str(source.attributes["fastmath"]) and str(source.results[0].type) == "f32"


def _contraction(source):
    """LLVM or ptxas may fuse a sum with a product where both allow it, so here they always do.

    Returns the operands and the function.
    """
    for side, product in enumerate(source.operands) if _may_contract(source, "arith.addf", "arith.subf") else ():
        if _may_contract(product.owner, "arith.mulf"):
            first, second = (-1 if source.name == "arith.subf" and side == i else 1 for i in (1, 0))
            operands = [*product.owner.operands, source.operands[1 - side]]
            return operands, lambda a, b, c: floats.fma(first * a, b, second * c)  # noqa: B023
    return None


class Decoder:
    def __init__(self, kernel):
        self.kernel, self._numbers, self._types = kernel, {}, {}

    def region(self, region):
        if not len(region.blocks):
            return Region([], [], [])
        require(len(region.blocks) == 1, "unmodelled", "a region of several blocks")
        block = region.blocks[0]
        arguments = self._define(block.arguments)
        *ops, last = (self._op(op.operation) for op in block.operations)
        _mark_stores(ops)
        return Region(arguments, ops, last.operands)

    def _define(self, values):
        return [self._numbers.setdefault(value, len(self._numbers)) for value in values]

    def type_of(self, kind):
        if kind not in self._types:
            is_vector = isinstance(kind, ir.VectorType)
            found = (kind.shape[0], self.type_of(kind.element_type)) if is_vector else MLIR_TYPES.get(str(kind))
            self._types[kind] = found
        return self._types[kind]

    def _op(self, source):
        results = list(source.results)
        operands, types = [self._numbers[x] for x in source.operands], [self.type_of(x.type) for x in results]
        op = Op(source.name, operands, self._define(results), types, source)
        self.prepare(op)
        return op

    def prepare(self, op):
        source, types = op.source, op.types
        if fused := _contraction(source):
            op.operands, op.compute = [self._numbers[x] for x in fused[0]], fused[1]
        elif op.name in PURE:
            op.compute = PURE[op.name](op)
        elif op.name == "arith.constant":
            number = op.attribute("value").value
            is_integer = types[0].kind in "bu"
            op.detail = np.array(number % (1 << 64) if is_integer else number).astype(types[0])
        elif op.name == "llvm.inline_asm":
            op.detail = parse(op.attribute("asm_string").value, op.attribute("constraints").value)
            self.kernel.statements += op.detail.statements
        elif op.name.startswith("scf."):
            op.regions = [self.region(region) for region in source.regions]
