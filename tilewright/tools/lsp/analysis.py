"""One run of the compiler over one version of a document: the checks of `tile check`, and what each name came to."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field

from tilewright.lang.codes import Code
from tilewright.lang.diagnostics import Diagnostic, Label
from tilewright.lang.errors import CompileError, LaunchError
from tilewright.lang.source import Source, Span
from tilewright.runtime.kernels import Kernel
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import Settings
from tilewright.semantic.checker import modules
from tilewright.semantic.checker.observation import Observation
from tilewright.semantic.checker.values import ViewRef
from tilewright.semantic.ir.core import Value
from tilewright.tools.lsp.files import Files
from tilewright.tools.lsp.inferred import InferredLayouts
from tilewright.tools.lsp.repair import with_repairs
from tilewright.tools.samples import sample_binding


@dataclass
class CheckedKernel:
    title: str
    observation: Observation
    layouts: InferredLayouts | None = None


@dataclass(frozen=True)
class Occurrence:
    """A name or an attribute in the text, with its values in one instance of a kernel."""

    span: Span
    values: list[object]
    instance: CheckedKernel

    def lowered(self) -> list[Value]:
        layouts = self.instance.layouts
        return list(dict.fromkeys(x for value in self.values for x in layouts.of(value))) if layouts else []

    def spelled(self, lowered: Value) -> str:
        assert self.instance.layouts
        return self.instance.layouts.spelled(lowered)


@dataclass
class Analysis:
    diagnostics: list[Diagnostic] = field(default_factory=list)
    occurrences: dict[int, Occurrence] = field(default_factory=dict)
    """Keyed by the offset of their end. In a function that several kernels call, they are the first kernel's."""

    def nearest(self, text: str, start: int, offset: int) -> Occurrence | None:
        """The last occurrence of this text between two offsets."""
        found = (x for x in self.occurrences.values() if start <= x.span.start <= offset and x.span.text == text)
        return max(found, key=lambda x: x.span.start, default=None)


def analyse(source: Source, files: Files, settings: Settings, is_stale: Callable[[], bool]) -> Analysis:
    """Checks a document, and never raises. It stops between kernels once `is_stale` says that the text has changed."""
    analysis = Analysis()
    try:
        if checked := with_repairs(source, lambda text: modules.load_module(text, files.find), analysis.diagnostics):
            for kernel in Module(source.name, checked, settings):
                if not is_stale():
                    _check(kernel, checked.kernels[kernel.name], checked.source is source, analysis)
    except Exception as error:  # A bug in the compiler must not take the editor's other features with it.
        logging.getLogger(__name__).exception("checking %s failed", source.name)
        message = f"the check stopped on a bug in Tilewright itself: {type(error).__name__}: {error}"
        analysis.diagnostics.append(Diagnostic(Code.LIMIT, message, Label(Span(source, 0, 0))))
    return analysis


def _check(kernel: Kernel, definition: modules.KernelDefinition, is_intact: bool, analysis: Analysis) -> None:
    target, found = kernel.settings.checked_target(), list[Diagnostic]()
    try:
        binding = sample_binding(kernel, {})
        statics = ", ".join(f"{name}={value}" for name, value in binding.texts.items())
        title = f"`{kernel.name}{statics and f'[{statics}]'}` for {target.name}"
        instance = CheckedKernel(title, Observation(definition, binding, target))
        for span, values in instance.observation.seen.items():
            at_run_time: list[object] = [value for value in values if isinstance(value, (Value, ViewRef))]
            analysis.occurrences.setdefault(span.end, Occurrence(span, at_run_time or values, instance))
        if is_intact:
            checked = kernel.instance(binding, target, show_notes=False)
            found += checked.program.notes
            program = checked.build().checked()
            found += program.notes
            instance.layouts = InferredLayouts(program)
    except CompileError as error:
        found += error.diagnostics
    except LaunchError as error:
        help = "give it a default, so that the editor has an instance to check"
        found.append(Diagnostic(Code.PARAMETER, str(error), Label(kernel.span), help=help))
    if is_intact:
        analysis.diagnostics += found
