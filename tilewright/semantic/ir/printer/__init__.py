"""The IR as `.tile` source, which checks again and means the same.

Values keep the user's names, numbered where one is assigned twice. A short expression that is used once is written
where it is used. Inferred layouts appear as annotations, so checking the text again fixes them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.lang.source import Span
from tilewright.layouts.shapes import show
from tilewright.semantic.ir import ops, traits
from tilewright.semantic.ir.core import Op, Region, Value
from tilewright.semantic.ir.formulas import COMPARISONS, CONVERSIONS, Formula
from tilewright.semantic.ir.ops.values import constant_of
from tilewright.semantic.ir.printer.scope import Scope
from tilewright.semantic.ir.printer.spellings import quoted, spelling
from tilewright.semantic.ir.printer.text import Text, group
from tilewright.semantic.ir.program import Parameter, Program
from tilewright.semantic.ir.size_expressions import NUM_SMS, Apply, Atom, Expression, fold
from tilewright.semantic.ir.types import Tensor

_LONGEST_INLINED = 56
_LONGEST_HEADER = 120
_INDENT = "    "


def print_program(program: Program) -> str:
    settled = "".join(f", {name} = {text}" for name, text in program.statics.items())
    return print_file(f"For {program.target.name}{settled}", [(program, None)])


def print_file(comment: str, kernels: Sequence[tuple[Program, str | None]]) -> str:
    """Several programs, each with its docstring if it has one."""
    programs = [program for program, _ in kernels]
    fixed = [name for x in programs for name in (*x.dimensions, *(parameter.name for parameter in x.parameters))]
    printer = _Printer([x.name for x in programs], fixed)
    texts = [printer.kernel(*each) for each in kernels]
    constants = "\n".join(f"const {name} = {text}" for text, name in printer.constants.items())
    functions = ["\n".join([f"fn {name}({x[0]}):", *_indented(x[1:])]) for x, name in printer.functions.items()]
    heading = "\n".join(f"# {line}".rstrip() for line in comment.splitlines())
    return "\n\n".join(filter(None, [heading, constants, *functions, *texts])) + "\n"


def print_header(program: Program) -> str:
    """The signature, and all else that is the launcher's to do: the grid, the requirements and the scratch tensors."""
    return _Printer((), ()).header(program, None)


def type_text(parameter: Parameter) -> str:
    return _Printer((), ()).type_of(parameter)


class _Printer(Scope):
    program: Program
    required: set[Span]
    uses: Counter[Value]

    def _is_implied(self, op: Op) -> bool:
        return isinstance(op, ops.Assume) and op.span in self.required

    def _count_uses(self) -> Counter[Value]:
        """Neither a view's extents nor unused scalar arithmetic are printed, so they use nothing."""
        uses = Counter(value for region in self.program.body.regions() for value in region.results)
        for op in reversed(list(self.program.body.walk())):
            if not self._is_implied(op) and not (_is_arithmetic(op) and not uses[op.result]):
                uses.update(op.operands)
                uses.subtract(op.view.extents if isinstance(op, ops.Load | ops.Store | ops.Atomic) else ())
        return uses

    def kernel(self, program: Program, doc: str | None) -> str:
        self.begin_kernel()
        self.program, self.required = program, {requirement.span for requirement in program.requirements}
        self.texts |= {value: Text(name) for name, value in program.dimensions.items()}
        self.texts |= {parameter.value: Text(parameter.name) for parameter in program.parameters}
        self.uses = self._count_uses()
        return "\n".join([self.header(program, doc), *_indented(self._block(program.body))])

    def header(self, program: Program, doc: str | None) -> str:
        arguments = [self._parameter(x) for x in program.passed if not x.is_result]
        results = [self._parameter(x) for x in program.parameters if x.is_result]
        returns = f" -> ({', '.join(results)})" if results else ""
        header = f"kernel {program.name}({', '.join(arguments)}){returns}:"
        if doc and len(header) > _LONGEST_HEADER:
            returns = returns if len(returns) < _LONGEST_HEADER - 1 else f" -> ({_wrapped(results)})"
            header = f"kernel {program.name}({_wrapped(arguments)}){returns}:"
        body = [*([f'"""{doc}"""'] if doc else []), self._launch(program)]
        for requirement in program.requirements:
            message = f", {quoted(requirement.message)}" if requirement.message else ""
            body.append(f"require {self._host(requirement.condition)}{message}")
        body += [f"scratch {self._parameter(x)}" for x in program.scratch]
        return "\n".join([header, *_indented(body)])

    def type_of(self, parameter: Parameter) -> str:
        return str(parameter.value.dtype) + (show(map(self._host, parameter.extents)) if parameter.extents else "")

    def _parameter(self, parameter: Parameter) -> str:
        kind, text = parameter.value.type, self.type_of(parameter)
        if isinstance(kind, Tensor) and not (parameter.is_result or parameter.is_scratch):
            text = f"&mut {text}" if kind.mutable else f"&{text}"
        default = parameter.default if parameter.fill is None else parameter.fill
        return f"{parameter.name}: {text}" + ("" if default is None else f" = {self._host(default)}")

    def _launch(self, program: Program) -> str:
        def shortest(extents: Sequence[object]) -> str:
            texts = list(map(str, extents))
            while len(texts) > 1 and texts[-1] == "1":
                texts.pop()
            return texts[0] if len(texts) == 1 else group(texts)

        text = f"launch grid={shortest([self._host(extent) for extent in program.grid])}, warps={program.warps}"
        cluster = f", cluster={shortest(program.cluster)}" * (program.cluster_size > 1)
        return text + cluster + ", resident=True" * program.resident + ", overlap=True" * program.overlap

    def _host(self, expression: Expression) -> Text:
        def leaf(x: Atom) -> Text:
            return self.call("num_sms") if x == NUM_SMS else Text(x) if isinstance(x, str) else self.number(x)

        def apply(node: Apply[Atom], folded: Iterator[Text]) -> Text:
            operands, last = list(folded), node.operands[-2:]
            if node.formula is Formula.CAST:  # In an extent, a dtype's name that is not called would be a dimension.
                return self.call(node.dtype, operands[0])
            literals = [x for x in last if isinstance(x, int | float)]
            if node.formula not in COMPARISONS | CONVERSIONS and len(literals) == len(last):
                operands[-1] = self.number(literals[-1], node.dtype)
            return self.formula(node.formula, operands, node.dtype)

        return fold(expression, leaf, apply)

    def function(self, stem: str, region: Region) -> str:
        parameters = ", ".join(self._name(value, value.name or "x") for value in region.arguments)
        body = [*self._block(region), f"return {', '.join(str(self.typed(x)) for x in region.results)}"]
        return self.shared_function(stem, parameters, body)

    def _name(self, value: Value, stem: str | None = None) -> str:
        name = self.fresh(stem or value.name)
        self.texts[value] = Text(name)
        return name

    def _block(self, region: Region) -> list[str]:
        lines: list[str] = []
        inlined = self._inlined(region)
        for op in region.ops:
            needs_no_line = _is_arithmetic(op) and (isinstance(op, ops.Constant) or not self.uses[op.result])
            if needs_no_line or self._is_implied(op):
                continue
            if isinstance(op, ops.If):
                lines += self._if(op)
            elif isinstance(op, ops.Loop):
                lines += self._loop(op)
            elif isinstance(op, ops.Specialize):
                lines += self._specialize(op)
            elif op in inlined and len((text := spelling(op, self)).text) <= _LONGEST_INLINED:
                self.texts[op.result] = text
            else:
                lines.append(self._statement(op, text if op in inlined else spelling(op, self)))
        return lines

    def _inlined(self, region: Region) -> set[Op]:
        """The ops that can be written where their one use is. An op on tiles does not move past an effect."""
        found: set[Op] = set()
        nearby = dict.fromkeys(region.results, True)
        """The values used further on, and whether that use has the same name."""
        scalars = set(region.results)
        for op in reversed(region.ops):
            if op.pure and len(op.results) == 1 and self.uses[value := op.result] == 1 and not _has_block(op):
                shown = value.layout is not None and not isinstance(op, (ops.Elementwise, ops.Broadcast))
                close = value in (scalars if value.is_scalar else nearby) and not isinstance(op, traits.AliasesBuffer)
                if close and not shown and (value.name is None or nearby.get(value)):
                    found.add(op)
            if not op.pure:
                nearby = {}
            if not isinstance(op, ops.WgmmaWait):
                nearby |= {x: isinstance(op, ops.Loop) and x in op.initial for x in op.operands}
                scalars.update(op.operands)
        return found

    def _statement(self, op: Op, text: Text) -> str:
        reason = getattr(op, "reason", None)
        remark = f"  # {' '.join(reason.split())}" if reason else ""
        if isinstance(op, ops.WgmmaWait):
            self.texts |= {result: self.typed(value) for value, result in zip(op.values, op.results)}
        if isinstance(op, ops.WgmmaWait) or not any(self.uses[value] or value.name for value in op.results):
            return f"{text}{remark}"
        targets, first = ", ".join(map(self._name, op.results)), op.results[0]
        if first.layout is None:
            return f"{targets} = {text}{remark}"
        kind = f"{self.type(first.dtype, first.shape)} @ {self.constant('LAYOUT', first.layout)}"
        if len(op.results) > 1 or first.pending or isinstance(op, ops.Wgmma):
            return f"{targets} = {text}  # {kind}"
        return f"{targets}: {kind} = {text}{remark}"

    def _assign(self, names: Sequence[str], values: Sequence[Value]) -> list[str]:
        pairs = [(name, text) for name, value in zip(names, values) if (text := str(self.typed(value))) != name]
        return [" = ".join(", ".join(side) for side in zip(*pairs))] if pairs else []

    def _if(self, op: ops.If) -> list[str]:
        names = [self._name(result) for result in op.results]
        then, otherwise = ([*self._block(x), *self._assign(names, x.results)] for x in (op.then, op.otherwise))
        lines = [f"if {self.bare(op.condition)}:", *_indented(then)]
        return [*lines, "else:", *_indented(otherwise)] if otherwise else lines

    def _loop(self, op: ops.Loop) -> list[str]:
        carried = op.body.arguments[1:]
        names = [self._name(argument, argument.name or result.name) for argument, result in zip(carried, op.results)]
        self.texts |= {result: Text(name) for result, name in zip(op.results, names)}
        lines = [line for name, value in zip(names, op.initial) for line in self._assign([name], [value])]
        counter = self._name(op.counter, op.counter.name or "iteration")
        body, ending = self._block(op.body), self._assign(names, op.body.results[1:])
        if op.stop:
            bounds = [str(self.bare(value)) for value in (op.start, op.stop, op.step)]
            bounds = bounds if bounds[2] != "1" else bounds[bounds[0] == "0" : 2]
            bounds += [f"stages={op.stages}"] * bool(op.stages) + [f"unroll={op.unroll}"] * (op.unroll > 1)
            lines.append(f"for {counter} in {self.call('range', *bounds)}:")
        else:
            lines += [f"{counter} = {self.typed(op.start)}"] * bool(self.uses[op.counter]) + ["while True:"]
            ending += [f"{counter} += {self.bare(op.step)}"] * bool(self.uses[op.counter])
        if constant_of(op.leave) is not False:
            leave = self.fresh("leave") if ending else self.bare(op.leave)
            body += [f"{leave} = {self.bare(op.leave)}"] * bool(ending)
            ending += [f"if {leave}:", f"{_INDENT}break"]
        return [*lines, *_indented(body + ending)]

    def _specialize(self, op: ops.Specialize) -> list[str]:
        names, lines = [self._name(result) for result in op.results], []
        for role in op.roles:
            copies = role.copies if role.copies > 1 else None
            settings = {"warps": role.warps, "registers": role.registers, "copies": copies}
            header = ", ".join(f"{key}={value}" for key, value in settings.items() if value)
            body = [*self._block(role.body), *self._assign(names, role.body.results)]
            lines += [f"role {role.name}({header}):", *_indented(body)]
        return ["specialize:", *_indented(lines)]


def _is_arithmetic(op: Op) -> bool:
    return isinstance(op, (ops.Constant, ops.Elementwise, ops.Position)) and op.result.is_scalar


def _has_block(op: Op) -> bool:
    return bool(op.regions) and not isinstance(op, traits.Combines)


def _wrapped(items: Sequence[str]) -> str:
    line = ", ".join(items)
    lines = [line] if len(_INDENT + line) <= _LONGEST_HEADER else [f"{x}," for x in items]
    return "\n".join(["", *_indented(lines), ""])


def _indented(lines: Sequence[str]) -> list[str]:
    return [_INDENT + line for line in lines or ["pass"]]
