"""Every kernel in `examples/` passes the checks and gives the same values, before and after the compiler's rewrites."""

import re

import numpy as np
import pytest
from backends import kernel_of, simulated_both_ways
from cases import EXAMPLES, Case, target_of
from refusals import assert_refused, refusal
from sampling import in_sample

from tilewright.tools.inputs import gather

SOURCES = {path.name: path.read_text() for path in sorted(EXAMPLES.glob("*.tile"))}
SOURCES |= {
    path.name: source
    for path in sorted(EXAMPLES.glob("*.py"))
    for source in re.findall(r'tw.compile\("""(.*?)"""', path.read_text(), re.DOTALL)
}
KERNELS = [(file, name) for file, source in SOURCES.items() for name in re.findall(r"^kernel (\w+)", source, re.M)]
TARGETS = ("sm_75", "sm_80", "sm_90a", "sm_100a", "sm_120")


def is_sampled(file, name, target):
    return target == target_of(SOURCES[file]) or in_sample(f"{file} {name} {target}", 8 if target == "sm_75" else 3)


@pytest.mark.only_if(holds=is_sampled)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("file", "name"), KERNELS)
def test_the_rewrites_keep_the_values(file, name, target):
    source = SOURCES[file]

    def inputs(_):
        return gather(kernel_of(source, name, target), {}, {}, seed=0).values

    case = Case(name, source, inputs, None, kernel=name, rtol=2**-7, atol=2**-7, target=target)
    if code := refusal(file, target):
        assert_refused(code, lambda: simulated_both_ways(case, case.arguments()))
        return
    found = simulated_both_ways(case, case.arguments())
    result = next(iter(found.values())).astype(np.float64)
    assert result.any() and np.isfinite(result).all()
