"""The files that users keep: pickles, bundles and tuning results. `write` makes one of each with a release's code."""

import json
import pickle
from pathlib import Path

import fake_cuda
import numpy as np
import pytest
from click.testing import CliRunner

import tilewright as tw
from tilewright.library import attentions
from tilewright.library.tiling import Costs, Pair, Tiling
from tilewright.runtime.device_arrays import DeviceArray
from tilewright.tools.cli import tile

SOURCES = {
    "part.tile": "const OFFSET = 41\n",
    "main.tile": """\
from std.orders import row_major
from part import OFFSET

kernel shift[BLOCK: int = 32](x: &i32[N]) -> (y: i32[N]):
    launch grid=cdiv(N, BLOCK)
    tune BLOCK=(64, 128)
    _, col = row_major(program_id(0), 1, cdiv(N, BLOCK))
    store(y[col * BLOCK +: BLOCK], load(x[col * BLOCK +: BLOCK]) + OFFSET)
""",
}
X = np.arange(256, dtype=np.int32)

MMA = "mma_layout(2, [2, 2], [16, 8])"
LAYOUTS = {
    "blocked": "blocked([1, 4], [4, 8], [4, 1], [1, 0])",
    "sliced": f"sliced({MMA}, 0)",
    "mma_layout": MMA,
    "dot_operand": f"dot_operand({MMA}, 0, 2)",
    "linear": "linear([], [[1], [3], [4], [8], [16]], [])",
    "swizzled": "swizzled(4, 1, 8, [1, 0])",
    "nvmma": "nvmma(128, 16)",
    "padded": "padded([[32, 1]], [1, 0])",
    "shared_linear": "shared_linear([[0, 1], [1, 1]])",
    "tmem_layout": "tmem_layout([128, 8])",
}
VALUES = {
    "Hopper": attentions.Hopper(keys=64),
    "Plain": attentions.Plain(queries=64, warps=4),
    "Decode": attentions.Decode(splits=2),
    "HopperBackward": attentions.HopperBackward(stages=3),
    "PlainBackward": attentions.PlainBackward(own=64, warps=4),
    "Tiling": Tiling(64, 128, pingpong=True, pair=Pair.SHARE_A, band=2),
    "Costs": Costs(latency=1000),
    "Pair": Pair.SHARE_B,
}
"""Each is equal to its pickle."""

WRONG_NAME = "fn f(x):\n    return x + 1.5 + y\n\nkernel k(x: &mut f32[1]):\n    launch grid=1\n    store(x[0], f(1))\n"
RACE = "kernel k(x: &mut i32[1]):\n    launch grid=2\n    store(x[0], program_id(0).to(i32))\n"


def caught(kind, action):
    with pytest.raises(kind) as error:
        action()
    return error.value


def errors(kernel):
    compile_error = caught(tw.CompileError, lambda: tw.compile(WRONG_NAME).k.build())
    return {
        "Error": tw.Error("a message"),
        "CompileWarning": tw.CompileWarning("a message"),
        "CompileError": compile_error,
        "Diagnostic": compile_error.diagnostics[0],
        "LaunchError": caught(tw.LaunchError, lambda: kernel(X.astype(np.float32))),
        "SimulationError": caught(tw.SimulationError, lambda: tw.compile(RACE).k.simulate(X[:1].copy())),
    }


def block_of(launch):
    return int(launch.plan.program.statics["BLOCK"])


def tuned(kernel):
    with pytest.MonkeyPatch.context() as patch:
        fake_cuda.install(patch).milliseconds_of = lambda launch: 1 / block_of(launch)
        return kernel.tune(DeviceArray.of(X))


def bundled():
    (configs := Path("configs.json")).write_text(json.dumps([{"BLOCK": 64}]))
    line = "build main.tile --configs configs.json --target sm_90a -o main.twb"
    assert CliRunner().invoke(tile, line.split(), catch_exceptions=False).exit_code == 0
    configs.unlink()
    return tw.load("main.twb")


def write():
    """Writes to the current folder. `objects.pickle` maps names to pickles, so that each loads or fails alone."""
    for name, text in SOURCES.items():
        Path(name).write_text(text)
    module, bundle = tw.load("main.tile", target="sm_80", strict=True), bundled()
    objects = VALUES | errors(module.shift) | {name: tw.layout(text) for name, text in LAYOUTS.items()}
    objects["Tuning"] = tuned(tw.load("main.tile").shift)
    Path("objects.pickle").write_bytes(pickle.dumps({name: pickle.dumps(x) for name, x in objects.items()}))
    for name, value in {"module": module, "kernel": module.shift, "bundle": bundle}.items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(value))
