"""Recordings from a real GPU. On one, `python tests/profiling/recorded.py [FOLDER]` makes them anew."""

import json
import sys
import zipfile
from dataclasses import asdict, fields
from pathlib import Path

import numpy as np
import planted

import tilewright as tw
from tilewright.lowering.probes.plan import Activity, Probe, SourceLine
from tilewright.runtime.profiling import recorder
from tilewright.runtime.profiling.instructions import Cost
from tilewright.runtime.profiling.recording import Gpu, Recording, Track
from tilewright.runtime.profiling.samples import Samples

FOLDER = Path(__file__).parent / "recordings"
EXAMPLES = Path(__file__).parents[2] / "examples"
_ARRAYS = [each.name for each in fields(Samples)]
_LAUNCHES = ("survey", "samples")


def example(name):
    return tw.compile((EXAMPLES / f"{name}.tile").read_text(), target="sm_90a")[name]


def save(recording, path):
    plain = {name: x for name, x in asdict(recording).items() if name not in _LAUNCHES}
    plain["costs"] = [(pair, cost.counts, list(cost.lines.items())) for pair, cost in recording.costs.items()]
    plain["texts"] = list(recording.texts.items())
    arrays = {f"{x}.{name}": getattr(getattr(recording, x), name) for x in _LAUNCHES for name in _ARRAYS}
    arrays["json"] = np.array(json.dumps(plain, default=lambda activity: activity.value).encode())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_LZMA) as archive:  # A third smaller than NumPy's own compression.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)


def _probe(plain):
    lines = {name: plain[name] and SourceLine(*plain[name]) for name in ("line", "ring", "loop")}
    return Probe(**plain | lines | {"activity": Activity(plain["activity"])})


def _by_line(items):
    return {SourceLine(*line): x for line, x in items}


def load(name):
    with np.load(FOLDER / f"{name}.npz") as stored:
        plain = json.loads(stored["json"].item())
        plain |= {x: Samples(*(stored[f"{x}.{name}"] for name in _ARRAYS)) for x in _LAUNCHES}
    plain["costs"] = {tuple(pair): Cost(counts, _by_line(lines)) for pair, counts, lines in plain["costs"]}
    plain |= {"gpu": Gpu(**plain["gpu"]), "grid": tuple(plain["grid"]), "texts": _by_line(plain["texts"])}
    plain |= {"probes": list(map(_probe, plain["probes"])), "tracks": [Track(**x) for x in plain["tracks"]]}
    return Recording(**plain)


def main(folder):
    recorder.BUFFER_BYTES = 192 << 10
    profiles = {name: planted.profile(name) for name in planted.ARGUMENTS}
    profiles["matmul"] = example("matmul").profile(*planted.matrices(4096, 2048))
    profiles["add"] = example("add").profile(planted.ones(1 << 25), planted.ones(1 << 25))
    for name, profile in profiles.items():
        save(profile._findings.recording, folder / f"{name}.npz")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
