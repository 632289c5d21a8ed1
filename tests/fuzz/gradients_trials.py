"""Compares a random kernel's generated gradients with finite differences, and with each other."""

import re
import warnings
from dataclasses import replace

import numpy as np

import tilewright as tw
from fuzz.trials import OK, Outcome, _failure
from tilewright.runtime.gradients import gradient_of
from tilewright.semantic.gradients import Strategy as Strategy

BACKENDS = ("simulator", "native", "gpu")
"""Where the backward kernels run. The simulator has every check on."""
STEPS = 1e-5, 3e-6
DRAWS = 4


class Mismatch(Exception):
    pass


def gradient_for(fuzzed, kernel, values, rewrites=True):
    call = kernel.header.classify((), values)
    options = {"may_save": fuzzed.may_save, "rewrites": rewrites, "sizes": fuzzed.pretended}
    return gradient_of(kernel, kernel.header.bind(call), wanted=fuzzed.wanted, device=call.device, **options)


def plans_of(fuzzed):
    values = fuzzed.values(np.random.default_rng(0))
    gradient = gradient_for(fuzzed, tw.compile(fuzzed.source).fuzzed, values)
    return gradient.plan, gradient.plan_for(deterministic=True)


def strategies_of(fuzzed):
    return {strategy.name for plan in plans_of(fuzzed) for strategy in plan.strategies}


def by_name(fuzzed, results):
    names = re.findall(r"\b(y\d+): ", fuzzed.source)
    return dict(zip(names, results if isinstance(results, tuple) else [results], strict=True))


def slopes_of(fuzzed, kernel, values, weights, rng):
    """Two directions for each wanted argument, with the slope of the results' weighted sum. None near a kink."""
    exact = {"LOW": "f64"} if "LOW" in fuzzed.source else {}

    def slope(name, direction, step):
        ahead, behind = (
            by_name(fuzzed, kernel(**values | exact | {name: moved(values[name], by * direction)}))
            for by in (step, -step)
        )
        return sum(np.sum((ahead[y] - behind[y]) * weights[y]) for y in weights) / (2 * step)

    def moved(x, by):
        return np.add(x, by, out=np.empty_like(x)) if np.ndim(x) else float(x + by)

    slopes = []
    for name in fuzzed.wanted * 2:
        direction = rng.normal(size=np.shape(values[name]))
        coarse, fine = (slope(name, direction, step) for step in STEPS)
        if not abs(coarse - fine) <= 3e-7 * (1 + abs(fine)):
            return None
        slopes.append((name, direction, fine))
    return slopes


def on(backend, values):
    if backend != "gpu":
        return values
    import torch

    return {name: torch.from_numpy(x).cuda() if isinstance(x, np.ndarray) else x for name, x in values.items()}


def on_the_host(x):
    return np.asarray(x.cpu() if hasattr(x, "cpu") else x)


def compare(what, found, wanted, tolerance):
    if found.shape != wanted.shape:
        raise Mismatch(f"{what} has the shape {found.shape}, not {wanted.shape}")
    if len(wrong := np.argwhere(~(abs(found - wanted) <= tolerance * (1 + abs(wanted).max())))):
        at = tuple(wrong[0].tolist())
        raise Mismatch(f"{what}: {len(wrong)} of {found.size} differ; {list(at)} is {found[at]}, not {wanted[at]}")


def check_gradients(fuzzed, backend):
    kernel, rng = tw.compile(fuzzed.source).fuzzed, np.random.default_rng(fuzzed.seed)
    for _ in range(DRAWS):
        values = fuzzed.values(rng)
        results = by_name(fuzzed, kernel.simulate_as_written(**values))
        weights = {name: rng.normal(size=y.shape) for name, y in results.items()}
        if slopes := slopes_of(fuzzed, kernel, values, weights, rng):
            break
    else:
        return Outcome(
            "no smooth point", f"the finite differences of two steps disagree at {DRAWS} draws of the inputs"
        )

    # The finite differences are those of the kernel without its casts to f32.
    to_slopes, to_others = (1e-4, 1e-4) if "LOW" in fuzzed.source else (1e-6, 1e-10)
    placed, plainest = on(backend, values), None
    for mode in ("unrewritten", "rewritten", "deterministic"):
        gradient = gradient_for(fuzzed, kernel, placed, rewrites=mode != "unrewritten")
        found = gradient.forward(placed)
        for name, y in results.items():
            compare(f"the {mode} forward's {name}", on_the_host(found[name]), y, to_others)

        def backward(gradient=gradient, found=found, mode=mode):
            given = on(backend, {name: weights[name] for name in gradient.results})
            options = {"deterministic": mode == "deterministic", "simulated": backend == "simulator"}
            grads = gradient.backward(placed | found, given, **options)
            zeros = {name: np.zeros(np.shape(values[name]) or 1) for name in fuzzed.wanted}
            return zeros | {name: on_the_host(grad) for name, grad in grads.items()}

        grads = backward()
        plainest = plainest or grads
        for name in fuzzed.wanted:
            if not np.isfinite(grads[name]).all():
                raise Mismatch(f"the {mode} gradient of {name} is not finite")
            compare(f"the {mode} gradient of {name}", grads[name], plainest[name], to_others)
        for name, direction, slope in slopes:
            derived = np.sum(grads[name] * direction)
            if not abs(derived - slope) <= to_slopes * (1 + np.linalg.norm(grads[name])):
                raise Mismatch(f"the {mode} gradient of {name} gives the slope {derived}, not {slope}")
        if mode == "deterministic" and backend != "simulator":
            for name, again in backward().items():
                compare(f"a second deterministic gradient of {name}", again, grads[name], 0)
    return Outcome(OK)


def attempt(fuzzed, backend):
    try:
        with warnings.catch_warnings(action="ignore", category=tw.CompileWarning):
            return check_gradients(fuzzed, backend)
    except Mismatch as mismatch:
        return Outcome("mismatch", str(mismatch))
    except Exception as error:
        return _failure(error)


def report(fuzzed, outcome):
    try:
        backward = plans_of(fuzzed)[0].text
    except Exception:
        backward = ""
    settings = f"{fuzzed.sizes}, wanted={fuzzed.wanted}, may_save={fuzzed.may_save}, sizes={fuzzed.pretended}"
    return "\n".join([fuzzed.source, backward, settings, f"{outcome.kind}: {outcome.message}", outcome.details])


def check(fuzzed, backend):
    outcome = attempt(fuzzed, backend)
    assert outcome.kind == OK, report(fuzzed, outcome)


def shrunk(fuzzed, backend):
    """Drops statements, with their blocks, and then wanted arguments, while the kernel still fails in the same way."""

    def symptom(candidate):
        outcome = attempt(candidate, backend)
        return outcome.kind, outcome.kind != "mismatch" and re.sub(r"\d+", "", outcome.message)[:30]

    first, lines = symptom(fuzzed), fuzzed.source.splitlines()
    for i in range(len(lines) - 1, next(i for i, line in enumerate(lines) if line.startswith(") -> ")), -1):
        indent = re.match(" *", lines[i])[0] + " "
        end = next((j for j in range(i + 1, len(lines)) if not lines[j].startswith(indent)), len(lines))
        fewer = replace(fuzzed, source="\n".join(lines[:i] + lines[end:]) + "\n")
        if symptom(fewer) == first:
            fuzzed, lines = fewer, fewer.source.splitlines()
    alone = (replace(fuzzed, wanted=[name]) for name in fuzzed.wanted)
    return next((candidate for candidate in alone if symptom(candidate) == first), fuzzed)
