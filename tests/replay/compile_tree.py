"""The half of the replay that runs inside one commit's tree, and compiles with that commit's compiler.

This file is today's and the compiler may be old, so it names no module of the compiler and uses the public interface
where that will do. Run it in the tree, with `.` and `tests` on the path: `compile_tree.py TARGET OUT.json [PATTERN]`.
"""

import inspect
import json
import re
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import cases
import library_calls

import tilewright as tw

CPU = "cpu"
CASE_TARGETS = ("sm_90a", "sm_100a")
"""What the test cases are written for. Each is tried on every target."""


class ReachedPtxas(Exception):
    pass


def code_of(build):
    """PTX, or another target's text. The build is stopped where it would run ptxas, which takes most of its time."""
    if build.target == CPU:
        return build.llvm
    if build.target == "ascend910b":
        return build.linalg
    compilation = build._compilation
    with mock.patch(f"{type(compilation).__module__}.assemble", side_effect=ReachedPtxas) as assemble:
        try:
            return compilation.ptx
        except ReachedPtxas:
            return assemble.call_args.args[0]


def example_builds(path, name, target):
    return [tw.load(path, target=target)[name].build()]


def case_builds(case, target):
    module = tw.compile(case.source, target=target)
    kernel = module[case.kernel] if case.kernel else list(module)[-1]
    return [kernel.build(**case.arguments(), **case.statics)]


def library_builds(call, target):
    """The library launches through `run_on_host`, so this takes its place and builds without running."""
    builds = []

    def record(kernel, call, checks):
        builds.append(kernel.for_target(target).build(**call.values))

    tw.Kernel.run_on_host = record
    call()
    return builds


def choose_library_kernels_for(target):
    """For arrays on the host, the library picks the kernels of the default target. It reads that on its first use."""
    targets = tw.targets.TARGETS
    tw.targets.DEFAULT_TARGET = targets.get(target, tw.targets.DEFAULT_TARGET)
    operands = sys.modules[inspect.getmodule(tw.library.matmul).Operand.__module__]
    if hasattr(operands, "HOST"):  # Only the plans for a GPU come to `run_on_host`.
        operands.HOST = replace(operands.HOST, is_cpu=False)
    elif target != CPU and hasattr(operands.SIMULATOR, "is_cpu"):  # Some routes are only for a GPU.
        operands.SIMULATOR = replace(operands.SIMULATOR, is_cpu=False)


def programs():
    """By name, a function from a target to the builds."""
    found = {}
    for path in sorted(Path("examples").rglob("*.tile")):
        for name in re.findall(r"(?m)^kernel (\w+)", path.read_text(encoding="utf-8")):
            found[f"example {path.stem}.{name}"] = partial(example_builds, path, name)
    for case in (case for written_for in CASE_TARGETS for case in cases.all_cases(written_for)):
        found[f"case {case.name}"] = partial(case_builds, case)
    return found | {f"library {name}": partial(library_builds, call) for name, call in library_calls.CALLS.items()}


def compiled(name, builds_for, target):
    """The code of each build by name. A program that the target refuses has its error in place of code."""
    try:
        builds = builds_for(target)
        if name.startswith("library "):
            kernels = [re.match(r"\w+", build.title)[0] for build in builds]
            return {f"{name}, launch {at + 1}: {kernels[at]}": code_of(build) for at, build in enumerate(builds)}
        return {name: code_of(builds[0])}
    except tw.CompileError as refusal:
        return {name: f"refused: {refusal.diagnostics[0].to_json()['code']}"}
    except tw.Error as refusal:
        return {name: f"refused: {type(refusal).__name__}"}


def main(target, out, pattern=""):
    assert Path(tw.__file__).is_relative_to(Path.cwd()), "an installed Tilewright hides the tree's own"
    choose_library_kernels_for(target)
    codes = {}
    for name, builds_for in programs().items():
        if re.search(pattern, name):
            codes |= compiled(name, builds_for, target)
    Path(out).write_text(json.dumps(codes), encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
