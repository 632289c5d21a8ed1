"""Runs the cases of the example kernels on the GPU, for NVIDIA's compute-sanitizer to watch.

compute-sanitizer --tool memcheck --error-exitcode 1 python tests/sanitize.py

Give synccheck `--without-copy-arrive`. It reports an overflow or a missing wait for the form of
`cp.async.mbarrier.arrive` that holds a phase open, as if that were an arrival.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import backends  # noqa: E402
from cases import EXAMPLES, all_cases  # noqa: E402

from tilewright.semantic.ir.ops import CopyArrive  # noqa: E402


def signals_from_copies(case):
    plan = backends.plan_of(case, case.arguments())
    return not plan.is_empty and any(
        isinstance(op, CopyArrive) for op in backends.build_of(plan).lowered.program.body.walk()
    )


if __name__ == "__main__":
    sources = {path.read_text() for path in EXAMPLES.glob("*.tile") if "tcgen05" not in path.read_text()}
    chosen = [case for case in all_cases() if case.source in sources]
    if "--without-copy-arrive" in sys.argv:
        chosen = [case for case in chosen if not signals_from_copies(case)]
    for case in chosen:
        print(case.name, flush=True)
        case.check(backends.on_gpu)
    print(f"{len(chosen)} cases of {len({case.source for case in chosen})} of the {len(sources)} examples are right")
