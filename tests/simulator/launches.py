"""Runs kernels on the IR as the checker leaves it, so that no static check or rewrite comes before the simulator."""

import numpy as np
import pytest
from cases import target_of

import tilewright as tw
from tilewright.simulator import NUM_SMS, simulate
from tilewright.targets import TARGETS


def kernel_of(source, name=None):
    module = tw.compile(source, target=target_of(source))
    return module[name] if name else list(module)[-1]


def target_for(kernel):
    return TARGETS[target_of(kernel.span.source.text)]


def plan_of(kernel, arguments):
    return kernel.plan(kernel.header.classify((), arguments), target_for(kernel), NUM_SMS)


def run_plan(plan, arguments, program=None, **options):
    """Returns the results and then the other tensors, by name."""
    arrays = {name: np.empty(plan.tensors[name].shape, plan.tensors[name].dtype.numpy) for name in plan.allocated}
    arrays |= {name: arguments[name] for name in plan.tensors if name not in arrays}
    for name, value in plan.fills.items():
        arrays[name][...] = value
    unwritten = [name for name in plan.allocated if name not in plan.fills]
    simulate(program or plan.program, arrays | plan.scalars, plan.dimensions, plan.grid, unwritten=unwritten, **options)
    return {name: arrays[name] for name in plan.results} | arrays


def run(source, checks=True, trace=None, out=print, **arguments):
    """Returns the one result, or a tuple of them."""
    plan = plan_of(kernel_of(source), arguments)
    found = run_plan(plan, arguments, checks=checks, trace=trace, out=out)
    results = tuple(found[name] for name in plan.results)
    return results[0] if len(results) == 1 else results


def marked_lines(source):
    return {number for number, line in enumerate(source.split("\n"), 1) if line.endswith("# <-")}


def fault_of(source, kind, *phrases, **arguments):
    """The run must fail with that kind and those phrases, and name every line that ends in `# <-`."""
    with pytest.raises(tw.SimulationError) as caught:
        run(source, **arguments)
    fault = caught.value
    assert fault.kind == kind, str(fault)
    assert marked_lines(source) <= set(fault.lines), str(fault)
    for phrase in phrases:
        assert phrase in str(fault), str(fault)
    return fault


def edited(source, *pairs):
    """Makes each replacement, of a text that must be there."""
    for old, new in pairs:
        assert old in source, old
        source = source.replace(old, new)
    return source


def marked(source, *texts):
    """Marks the lines that end in these texts."""
    return edited(source, *((f"{text}\n", f"{text}  # <-\n") for text in texts))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)
