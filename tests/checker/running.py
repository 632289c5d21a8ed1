"""Checks source text, and runs it in the simulator."""

from cases import target_of

import tilewright as tw
from tilewright.lang.source import Source
from tilewright.library import standard_source
from tilewright.semantic.checker import instantiate
from tilewright.semantic.checker.modules import load_module
from tilewright.semantic.checker.signature import bind
from tilewright.targets import TARGETS


def module_of(text, name="test.tile", **files):
    def loader(path, importer):
        return Source.of(files[path], f"{path}.tile") if path in files else standard_source(path)

    return load_module(Source.of(text, name), loader)


def check(text, name="test.tile", target=None, **statics):
    """The program of each kernel, from its defaults and sample dimensions."""
    kernels = module_of(text, name).kernels.values()
    target = target or target_of(text)
    return [instantiate(kernel, bind(kernel, statics, {}, sample=True), TARGETS[target]) for kernel in kernels]


def kernel_named(text, name=None):
    """By default the last one."""
    module = tw.compile(text, target="sm_90a")
    return module[name] if name else list(module)[-1]


def simulated(kernel, arguments, statics):
    """Every result and argument by name, as `Case.check` wants them."""
    found = kernel.simulate(**arguments, **statics)
    return dict(zip(kernel.header.results, found if isinstance(found, tuple) else (found,))) | arguments
