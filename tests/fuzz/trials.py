"""Tries one random kernel on a back end, says what went wrong, and cuts a failing kernel down."""

import random
import re
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import backends
import numpy as np
from ascend import upstream

import tilewright as tw
from fuzz.arrays import has_intact_guards
from fuzz.kernels import random_kernel
from fuzz.loops.gpu import on_gpu_with_guards
from fuzz.loops.kernels import LoopKernel, loop_kernel, softmax_kernel
from fuzz.loops.neighbours import neighbours_kernel
from fuzz.loops.scales import scales_kernel
from fuzz.loops.schedules import schedule_kernel
from tilewright.lowering.backends.cpu.plan import find_obstacle
from tilewright.lowering.schedule import candidates, coarsening, persistence
from tilewright.lowering.schedule.caution import Caution
from tilewright.runtime.builds import build as builds

OK = "ok"


def emulated(case, arguments):
    return backends.emulated(case, arguments, case.target)


def assembled(case, arguments):
    """Through LLVM and ptxas, or on to an AMD code object, with the simulator's results."""
    assert backends.build_of(backends.plan_of(case, arguments, case.target)).binary.code
    return backends.simulated(case, arguments)


def is_plain(case):
    return find_obstacle(backends.plan_of(case, case.arguments()).program) is None


def on_the_host(case, arguments):
    """As a call with NumPy arrays: natively, unless the kernel has a GPU's own instructions."""
    return (backends.native if is_plain(case) else backends.simulated)(case, arguments)


BACKENDS = {
    "simulator": [backends.as_written, backends.simulated],
    "emulator": [emulated],
    "ptxas": [assembled],
    "native": [on_the_host],
    "ascend": [upstream.on_cpu],
    "gpu": [backends.on_gpu] * 3,
}
"""The runs of one trial. Each must agree with the reference and with the run before. A GPU's race may show in few."""

GENERATORS = {
    "ops": lambda seed, backend: random_kernel(seed),
    "loops": lambda seed, backend: loop_kernel(seed, large=backend == "gpu"),
    "softmax": lambda seed, backend: softmax_kernel(seed, large=backend == "gpu"),
    "schedules": lambda seed, backend: schedule_kernel(seed, large=backend == "gpu"),
    "neighbours": lambda seed, backend: neighbours_kernel(seed, large=backend == "gpu"),
    "scales": lambda seed, backend: scales_kernel(seed, large=backend == "gpu"),
}


def kernel_for(generator, seed, backend, target=None):
    if generator == "ops":
        return random_kernel(seed, target or "sm_90a")
    kernel = GENERATORS[generator](seed, backend)
    kernel.draft.target = target or kernel.draft.target
    return kernel


@dataclass(frozen=True)
class Outcome:
    kind: str
    message: str = ""
    details: str = ""


@contextmanager
def compiling(kernel):
    """Lowers with the kernel's `Caution` and schedule, and coarsens however short its loops are.

    Odd seeds get no spare blocks, so that a block takes several tiles of a small grid. Yields a list, which gains the
    text of each remark.
    """
    remarks, least, original = [], getattr(kernel, "caution", Caution.NONE), builds.lower

    def lower(program, specialization, options, caution=Caution.NONE):
        lowered = original(program, specialization, options, max(caution, least))
        remarks.extend(remark.text for remark in lowered.remarks)
        return lowered

    def any_time(graph, schedule, costs):
        steps = [graph.nodes.index(op) for op in schedule.steps if op in graph.nodes]
        return 1 + random.Random(f"{kernel.seed} {len(schedule.delayed)} {steps}").random()

    time = any_time if getattr(kernel, "any_schedule", False) else candidates._time
    with (
        mock.patch.object(builds, "lower", lower),
        mock.patch.object(candidates, "_time", time),
        mock.patch.object(coarsening, "_OPERANDS_TO_OTHERS", 0),
        mock.patch.object(persistence, "_OVERSUBSCRIPTION", 1 if kernel.seed % 2 else persistence._OVERSUBSCRIPTION),
    ):
        yield remarks


def attempt(kernel, backend):
    """A pipelined form may be given up for lack of shared memory. Any other reason hides an error in a rewrite."""
    backends.kernel_of.cache_clear()
    with compiling(kernel) as remarks:
        outcome = _compared(kernel, backend)
    given_up = [text for text in remarks if "was given up" in text and "shared memory" not in text]
    return Outcome("given up", given_up[0]) if given_up and outcome.kind == OK else outcome


def _compared(kernel, backend):
    case = kernel.case()
    try:
        expected = case.reference(**case.arguments())
    except Exception as error:
        return _described("the reference", error)
    standards = {"the reference": expected}
    for run in BACKENDS[backend]:
        if run is backends.on_gpu and isinstance(kernel, LoopKernel):
            run = on_gpu_with_guards
        try:
            with warnings.catch_warnings(action="ignore", category=tw.CompileWarning):
                found = run(case, case.arguments())
        except Exception as error:
            return _failure(error)
        for standard, wanted in standards.items():
            for name in expected:
                if difference := _difference(name, found[name], wanted[name], kernel.tolerance(name)):
                    return Outcome("mismatch", f"`{run.__name__}` against {standard}: {difference}")
        standards = {"the reference": expected, f"`{run.__name__}`": found}
    return Outcome(OK)


def _difference(name, found, wanted, tolerance):
    if not has_intact_guards(found):
        return f"memory around the elements of {name} was written"
    bits = f"u{found.itemsize}"
    if found.dtype == wanted.dtype and np.array_equal(found.view(bits), wanted.view(bits)):
        return None  # Most are equal bit for bit, and widening large tensors is slow.
    if found.dtype.kind in "biu":
        agrees = found == wanted
    else:
        agrees = np.isclose(found.astype(np.float64), wanted.astype(np.float64), 0, tolerance, equal_nan=True)
    if not len(wrong := np.argwhere(~agrees)):
        return None
    at = tuple(wrong[0].tolist())
    return f"{len(wrong)} of {found.size} differ; {name}{list(at)} is {found[at]}, not {wanted[at]}"


def _failure(error):
    if isinstance(error, tw.CompileError):
        first = error.diagnostics[0]
        return Outcome(f"refused: {first.code}", f"line {first.line}: {first.message}", str(error))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "site-packages" not in frame.filename]
    return _described(f"{Path(frames[-1].filename).name}:{frames[-1].name}", error)


def _described(place, error):
    message = str(error).strip().partition("\n")[0][:160]
    return Outcome(f"{type(error).__name__} in {place}", message, "".join(traceback.format_exception(error)))


def check(kernel, backend):
    outcome = attempt(kernel, backend)
    assert outcome.kind == OK, report(kernel, outcome)


def report(kernel, outcome):
    case = kernel.case()
    arguments = [
        f"{name}: shape {x.shape}, strides in bytes {x.strides}" if isinstance(x, np.ndarray) else f"{name} = {x}"
        for name, x in case.arguments().items()
    ]
    return "\n".join([kernel.source, case.target, *arguments, f"{outcome.kind}: {outcome.message}", outcome.details])


def shrunk(kernel, backend):
    """Drops statements, with their blocks, while the kernel still fails in the same way."""
    kind, lines = attempt(kernel, backend).kind, kernel.source.splitlines()
    first = next(i for i, line in enumerate(lines) if line.startswith(("    pid = ", "    block = ")))
    for _ in range(2):
        for i in range(len(lines) - 1, first, -1):
            indent = re.match(" *", lines[i])[0] + " "
            end = next((j for j in range(i + 1, len(lines)) if not lines[j].startswith(indent)), len(lines))
            fewer = lines[:i] + lines[end:]
            if attempt(replace(kernel, source="\n".join(fewer) + "\n"), backend).kind == kind:
                lines = fewer
    return replace(kernel, source="\n".join(lines) + "\n")
