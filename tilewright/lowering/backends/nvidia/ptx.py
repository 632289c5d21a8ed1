"""All inline PTX but that of `ptx_tcgen05`, behind typed wrappers. Shared addresses have 32 bits, and global ones 64.

An instruction that only some threads run takes a predicate rather than a branch, so the threads of a warp stay
together for the barriers and matrix instructions around it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir
from mlir.dialects import llvm

from tilewright.lowering.backends.common.scalars import TRUE, Int, Scalar, integer

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f16": "h", "bf16": "h", "f32": "f", "f64": "d"}
_VECTORS = {1: "", 2: ".v2", 4: ".v4"}


class Operands:
    """Numbers the operands of one piece of PTX as its text names them. Results come first."""

    def __init__(self, results: Sequence[ir.Type] = (), initial: Sequence[Scalar] = ()) -> None:
        self._results, self._initial, self._inputs = list(results), list(initial), list[Scalar]()
        self.results = [f"${i}" for i in range(len(self._results))]

    def __call__(self, *operands: Int | Scalar) -> str:
        start = len(self._results) + len(self._inputs)
        self._inputs += [x.value if isinstance(x, Int) else x for x in operands]
        return ", ".join(f"${start + i}" for i in range(len(operands)))

    def guard(self, when: Int) -> str:
        return "" if when.known == 1 else f"@{self(when)} "

    def emit(self, text: str, *, pure: bool = False, memory: bool = False, writes_early: bool = False) -> list[Scalar]:
        """Emits the inline assembly. Results that have `initial` values are updated in place.

        Text that `writes_early` writes a result before it has read every input, so the two must not share a register.
        """
        inputs = [x.type for x in self._inputs]
        letters = {kind: _CONSTRAINTS[str(kind)] for kind in {*self._results, *inputs}}  # MLIR prints a type slowly.
        constraints = [f"={'&' * writes_early}{letters[kind]}" for kind in self._results]
        constraints += [letters[kind] for kind in inputs]
        constraints += [*map(str, range(len(self._initial))), *["~{memory}"] * memory]
        kinds = self._results
        kind = llvm.StructType.get_literal(kinds) if len(kinds) > 1 else kinds[0] if kinds else None
        operands = [*self._inputs, *self._initial]
        out = llvm.inline_asm(kind, operands, text, ",".join(constraints), has_side_effects=None if pure else True)
        return [_member(out, i, x) for i, x in enumerate(kinds)] if len(kinds) > 1 else [out] * len(kinds)


def _member(struct: Scalar, index: int, kind: ir.Type) -> Scalar:
    """`llvm.extractvalue` in half the time. Every MMA needs one for each register of its accumulator."""
    position = ir.DenseI64ArrayAttr.get([index])
    return ir.Operation.create("llvm.extractvalue", [kind], [struct], {"position": position}).result


def braces(names: Sequence[str] | str) -> str:
    return "{" + (names if isinstance(names, str) else ", ".join(names)) + "}"


def compute(instruction: str, kind: ir.Type, *inputs: Scalar) -> Scalar:
    """Emits an instruction whose result depends on its inputs alone."""
    name = Operands([kind])
    return name.emit(f"{instruction} $0, {name(*inputs)};", pure=True)[0]


def user_text(text: str, results: Sequence[ir.Type], inputs: Sequence[Scalar]) -> list[Scalar]:
    name = Operands(results)
    name(*inputs)
    return name.emit(text, pure=True)


def plain(instruction: str, *operands: Int | Scalar, when: Int = TRUE) -> None:
    """Emits an instruction that has no result, and stays in order with memory accesses. Each `%s` takes an operand."""
    name = Operands()
    name.emit(f"{name.guard(when)}{instruction % tuple(map(name, operands))};", memory=True)


def pin(values: Sequence[Scalar]) -> list[Scalar]:
    """Empty assembly, as an optimization barrier: LLVM must compute the values before it, and use them after it."""
    return Operands([x.type for x in values], values).emit("") if values else []


def end_block(never: Int) -> None:
    """Emits a branch that is never taken. ptxas schedules within basic blocks, so no instruction moves across it."""
    name = Operands()
    guard = name.guard(never)
    name.emit("{\n" + f"stay: {guard}nanosleep.u32 1;\n{guard}bra stay;" + "\n}")


def global_time() -> Int:
    return Int(Operands([integer(64)]).emit("mov.u64 $0, %globaltimer;")[0], 64)


def _shape(count: int, size_bytes: int) -> str:
    return f"{_VECTORS[count]}.{'u' if size_bytes == 1 else 'b'}{8 * size_bytes // count}"


def _policy(name: Operands, policy: Int | None) -> tuple[str, str]:
    return (".L2::cache_hint", f", {name(policy)}") if policy else ("", "")


def eviction_policy(priority: str | None) -> Int | None:
    """None for the priorities that mean nothing to L2."""
    if priority not in ("first", "last"):
        return None
    text = f"createpolicy.fractional.L2::evict_{priority}.b64 $0, 1.0;"
    return Int(Operands([integer(64)]).emit(text, pure=True)[0], 64)


def load(
    space: str, address: Int, size_bytes: int, others: Sequence[Scalar], when: Int = TRUE, policy: Int | None = None
) -> list[Scalar]:
    """`space` includes any qualifiers. `others` are the words that a thread keeps if it does not load."""
    name = Operands([x.type for x in others], () if when.known == 1 else others)
    target, (hint, extra) = braces(name.results) if len(others) > 1 else "$0", _policy(name, policy)
    text = f"{name.guard(when)}ld.{space}{hint}{_shape(len(others), size_bytes)} {target}, [{name(address)}]{extra};"
    return name.emit(text, memory=".nc" not in space)


def store(
    space: str, address: Int, size_bytes: int, words: Sequence[Scalar], when: Int = TRUE, policy: Int | None = None
) -> None:
    name = Operands()
    source, (hint, extra) = braces(name(*words)) if len(words) > 1 else name(*words), _policy(name, policy)
    text = f"{name.guard(when)}st.{space}{hint}{_shape(len(words), size_bytes)} [{name(address)}], {source}{extra};"
    name.emit(text, memory=True)


def _vector(names: Sequence[str]) -> str:
    return braces(names) if len(names) > 1 else names[0]


def atomic(form: str, address: Int, operands: Sequence[Sequence[Scalar]], when: Int) -> list[Scalar]:
    """`form` is all that follows `atom.`, and each operand is a list of words. A thread that takes no part gets 0."""
    name = Operands([x.type for x in operands[0]], [Int(0, x.type.width).value for x in operands[0]])
    head = f"{name.guard(when)}atom.{form} {_vector(name.results)}, [{name(address)}]"
    return name.emit(", ".join([head, *(_vector(list(map(name, words))) for words in operands)]) + ";", memory=True)


def reduce_into(form: str, address: Int, words: Sequence[Scalar], when: Int) -> None:
    plain(f"red.{form} [%s], {_vector(['%s'] * len(words))}", address, *words, when=when)


def reduce_warp(form: str, word: Scalar) -> Scalar:
    name = Operands([integer(32)])
    return name.emit(f"redux.sync.{form} $0, {name(word)}, 0xffffffff;")[0]


def load_matrices(address: Int, count: int, transposed: bool) -> list[Scalar]:
    name = Operands([integer(32)] * count)
    form = f"sync.aligned.m8n8.x{count}{'.trans' * transposed}.shared.b16"
    return name.emit(f"ldmatrix.{form} {braces(name.results)}, [{name(address)}];", memory=True)


def store_matrices(address: Int, words: Sequence[Scalar], transposed: bool, when: Int) -> None:
    name, form = Operands(), f"sync.aligned.m8n8.x{len(words)}{'.trans' * transposed}.shared.b16"
    name.emit(f"{name.guard(when)}stmatrix.{form} [{name(address)}], {braces(name(*words))};", memory=True)


def in_peer(address: Int, rank: Int) -> Int:
    return Int(compute("mapa.shared::cluster.u32", integer(32), address.value, rank.value))


def copy_async(destination: Int, source: Int, size_bytes: int, reads: Int, when: Int, whole_lines: bool) -> None:
    """Unless it `reads`, it writes zeros. With `whole_lines`, L2 fetches the 128 bytes around the source."""
    form = f"cp.async.{'cg' if size_bytes == 16 else 'ca'}.shared.global{'.L2::128B' * whole_lines}"
    plain(f"{form} [%s], [%s], {size_bytes}, %s", destination, source, ~reads, when=when)


def arrive_after_copies(barrier: Int, counts: bool = False, when: Int = TRUE) -> None:
    """Holds the phase open until this thread's copies have landed. If it `counts`, it is then an arrival as well."""
    plain(f"cp.async.mbarrier.arrive{'.noinc' * counts}.shared.b64 [%s]", barrier, when=when)


def expect_bytes(barrier: Int, expected_bytes: Int, when: Int) -> None:
    plain("mbarrier.expect_tx.shared.b64 [%s], %s", barrier, expected_bytes, when=when)


def init_barrier(barrier: Int, count: int, when: Int) -> None:
    plain(f"mbarrier.init.shared.b64 [%s], {count}", barrier, when=when)


def arrive(
    barrier: Int, expected_bytes: Int | None, when: Int, remote: bool, cluster_scope: bool, count: int = 1
) -> None:
    name = Operands()
    form = "arrive" + ".expect_tx" * (expected_bytes is not None) + ".release.cluster" * cluster_scope
    operands = f"_, [{name(barrier)}]" + (f", {name(expected_bytes)}" if expected_bytes else f", {count}" * (count > 1))
    name.emit(f"{name.guard(when)}mbarrier.{form}.shared{'::cluster' * remote}.b64 {operands};", memory=True)


def _wait_form(suspends: bool, cluster_scope: bool) -> str:
    return f"mbarrier.{'try' if suspends else 'test'}_wait.parity{'.acquire.cluster' * cluster_scope}.shared.b64"


def wait(barrier: Int, parity: Int, suspends: bool, cluster_scope: bool) -> None:
    name = Operands()
    attempt = f"{_wait_form(suspends, cluster_scope)} done, [{name(barrier)}], {name(parity)};"
    name.emit("{\n.reg .pred done;\nagain: " + attempt + "\n@!done bra again;\n}", memory=True)


def try_wait(barrier: Int, parity: Int, suspends: bool, cluster_scope: bool) -> Int:
    name = Operands([integer(1)])
    text = f"{_wait_form(suspends, cluster_scope)} $0, [{name(barrier)}], {name(parity)};"
    return Int(name.emit(text, memory=True)[0], 1)


def prefetch_tensor_map(tensor_map: Int, when: Int) -> None:
    name = Operands()
    name.emit(f"{name.guard(when)}prefetch.tensormap [{name(tensor_map)}];")


def bulk_load(
    space: str,
    destination: Int,
    tensor_map: Int,
    corner: Sequence[Int],
    barrier: Int,
    multicast: Int | None,
    policy: Int | None,
    when: Int,
) -> None:
    name, form = Operands(), f"cp.async.bulk.tensor.{len(corner)}d.{space}.global.mbarrier::complete_tx::bytes"
    operands = f"[{name(destination)}], [{name(tensor_map)}, {braces(name(*corner))}], [{name(barrier)}]"
    if multicast:
        form, operands = f"{form}.multicast::cluster", f"{operands}, {name(multicast)}"
    hint, extra = _policy(name, policy)
    name.emit(f"{name.guard(when)}{form}{hint} {operands}{extra};", memory=True)


def bulk_store(tensor_map: Int, corner: Sequence[Int], source: Int, reduction: str | None, when: Int) -> None:
    name, spaces = Operands(), f"async.bulk.tensor.{len(corner)}d.global.shared::cta"
    form = f"cp.reduce.{spaces}.{reduction}" if reduction else f"cp.{spaces}"
    operands = f"[{name(tensor_map)}, {braces(name(*corner))}], [{name(source)}]"
    name.emit(f"{name.guard(when)}{form}.bulk_group {operands};", memory=True)


def mma(form: str, a: Sequence[Scalar], b: Sequence[Scalar], acc: Sequence[Scalar]) -> list[Scalar]:
    name = Operands([x.type for x in acc], acc)
    total = braces(name.results)
    return name.emit(f"mma.sync.aligned.{form} {total}, {braces(name(*a))}, {braces(name(*b))}, {total};")


class Product(NamedTuple):
    """The operands of one `wgmma`."""

    a: Int | Sequence[Scalar]
    """A descriptor, or four registers."""
    b: Int
    words: Sequence[int]
    """Which words of the accumulator it updates."""
    adds: bool
    """Otherwise the old contents of those words are ignored."""


def wgmmas(form: str, products: Sequence[Product], acc: Sequence[Scalar], immediates: Sequence[int]) -> list[Scalar]:
    """Emits them as one piece of assembly, and returns the whole accumulator. All of them add, or none does."""
    touched = list(dict.fromkeys(i for product in products for i in product.words))
    name, lines = Operands([acc[i].type for i in touched], [acc[i] for i in touched if products[0].adds]), []
    registers = dict(zip(touched, name.results))
    for a, b, words, adds in products:
        total, left = braces([registers[i] for i in words]), name(a) if isinstance(a, Int) else braces(name(*a))
        operands = ", ".join([total, left, name(b), name(Int(adds, 1)), *map(str, immediates)])
        lines.append(f"wgmma.mma_async.sync.aligned.{form} {operands};")
    updated = dict(zip(touched, name.emit("\n\t".join(lines), writes_early=len(lines) > 1)))
    return [updated.get(i, x) for i, x in enumerate(acc)]
