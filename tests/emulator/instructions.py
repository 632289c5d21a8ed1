"""Runs a piece of inline PTX, and holds the tables of the models of instructions.

A model returns a list with a value for each target, or nothing. One that may have to wait is a generator.
"""

from functools import cache
from types import GeneratorType

import numpy as np

from emulator.faults import Fault, require, uniform
from emulator.ptx_text import SPECIAL_REGISTERS
from emulator.values import GUARDED, Pending, bits_of, merged, plain

MODELS = {}
"""By the name of an op. Each takes the op, the threads and the operands."""
_PTX = {}


def model(*names):
    def register(function):
        MODELS.update(dict.fromkeys(names, function))
        return function

    return register


def nvvm(*names):
    return model(*(f"nvvm.{name}" for name in names))


def ptx(*prefixes):
    """The model takes the statement, the threads that pass its guard, and its sources. Registers hold plain bits."""

    def register(model):
        _PTX.update(dict.fromkeys(prefixes, model))
        return model

    return register


@cache
def _model_of(name):
    prefix = name
    while prefix and prefix not in _PTX:
        prefix = prefix.rpartition(".")[0]
    require(bool(prefix), "unmodelled", f"the instruction {name}")
    return _PTX[prefix]


def run_text(text, threads, operands):
    if not text.statements:
        return _pinned(operands, threads)
    if not text.statements[0].name.startswith("wgmma.mma_async"):
        plain(operands)
    registers = {name: _bits(x) for name, x in zip(text.inputs, operands)}
    registers |= {name: threads.block.named[name][threads.numbers] for name in text.named}
    at = 0
    while at < len(text.statements):
        statement, at = text.statements[at], at + 1
        chosen = registers[statement.guard] != statement.negated if statement.guard else np.True_
        if statement.name == "bra":
            at = text.labels[statement.sources[0]] if uniform(chosen, "a branch in inline PTX") else at
        elif chosen.any():
            yield from _run(statement, threads, None if chosen.all() else chosen, registers, text.results)
    for name in text.named:
        threads.block.named[name][threads.numbers] = registers[name]
    for name in text.results:
        require(name in registers, "undefined", f"nothing writes {name}")
    return [_typed(registers[name], dtype) for name, dtype in text.results.items()]


def _pinned(operands, threads):
    if GUARDED.isdisjoint(map(type, operands)):
        return operands
    finished = threads.clocks.known[threads.ids, 0, threads.wgmma_agents].min()
    return [x.values if type(x) is Pending and x.time <= finished else x for x in operands]


def _bits(x):
    return x if type(x) is Pending else bits_of(x)


def _typed(x, dtype):
    return x if type(x) is Pending else x.view(dtype)


def _run(statement, threads, chosen, registers, results):
    def read(source):
        if isinstance(source, list):
            return list(map(read, source))
        if not isinstance(source, str) or source in SPECIAL_REGISTERS:
            return source
        if source not in registers:
            raise Fault("undefined", f"{source} is read before it is written")
        return registers[source] if chosen is None else registers[source][chosen]

    sources = list(map(read, statement.sources))
    if statement.name.startswith("wgmma.mma_async"):  # Its targets are read too, if they hold anything.
        sources.append([registers.get(name) for name in statement.targets])
    found = _model_of(statement.name)(statement, threads if chosen is None else threads[chosen], *sources)
    if isinstance(found, GeneratorType):
        found = yield from found
    for name, x in zip(statement.targets, found or ()):
        if type(x) is not Pending:
            x = bits_of(_fitted(x, results.get(name, x.dtype), statement))
        if chosen is not None:
            old = registers.get(name, np.full(len(chosen), 0xDEADBEEF).astype(x.dtype))
            x = merged(len(chosen), [(chosen, x), (~chosen, old[~chosen])])
        registers[name] = x


def _fitted(x, register, statement):
    """Only loads and conversions may write a register that is wider than their type."""
    if x.itemsize == register.itemsize:
        return x
    widens = x.itemsize < register.itemsize and statement.parts[0] in ("ld", "cvt") and x.dtype.kind in "iu"
    require(widens, "illegal", f"a result of {x.itemsize} bytes goes to a register of {register.itemsize}")
    return x.astype(f"u{register.itemsize}")
