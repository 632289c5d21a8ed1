"""Recordings from a real GPU. On one, `python tests/profiling/recorded.py [FOLDER]` makes them anew."""

import json
import sys
import zipfile
from dataclasses import asdict, replace
from math import prod
from pathlib import Path

import numpy as np
import planted

import tilewright as tw
from tilewright.lowering.probes.plan import HEADER, SAMPLE, Activity, Probe, SourceLine
from tilewright.runtime.profiling import recorder
from tilewright.runtime.profiling.instructions import Cost
from tilewright.runtime.profiling.recording import Gpu, Recording, Track
from tilewright.runtime.profiling.samples import Samples

FOLDER = Path(__file__).parent / "recordings"
EXAMPLES = Path(__file__).parents[2] / "examples"
_ARRAYS = {"blocks": np.int64, "headers": HEADER, "readings": SAMPLE}
_LAUNCHES = ("survey", "samples")
_SURVEYED_BLOCKS, _LEAST_BLOCKS, _MOST_BLOCKS, _READINGS = 160, 4, 32, 6000


def example(name):
    return tw.compile((EXAMPLES / f"{name}.tile").read_text(), target="sm_90a")[name]


def _only(samples, count, including):
    """About `count` blocks, evenly spread, with the block `including` among them."""
    step = -(-len(samples.blocks) // count)
    first = samples.blocks.tolist().index(including) % step
    return Samples(*(getattr(samples, name)[first::step] for name in _ARRAYS))


def thinned(recording):
    """What a smaller buffer would have held: fewer blocks, but always the longest. A whole survey stays whole."""
    survey = recording.survey
    longest = survey.blocks[survey.cycles.argmax()]
    if len(survey.blocks) < prod(recording.grid):
        survey = _only(survey, _SURVEYED_BLOCKS, longest)
    count = max(_LEAST_BLOCKS, _READINGS // recording.samples.readings[0].size)
    return replace(recording, survey=survey, samples=_only(recording.samples, min(count, _MOST_BLOCKS), longest))


def _packed(array):
    """The differences between neighbours, with a plane for each byte. They compress far better than clocks do."""
    words = np.ascontiguousarray(array)[..., None].view(np.uint32)
    return np.moveaxis(np.diff(words, axis=-2, prepend=np.uint32(0)).view(np.uint8), -1, 0).copy()


def _unpacked(planes, dtype):
    return np.moveaxis(planes, 0, -1).copy().view(np.uint32).cumsum(-2, np.uint32).view(dtype)[..., 0]


def save(recording, path):
    plain = {name: x for name, x in asdict(recording).items() if name not in _LAUNCHES}
    plain["costs"] = [(pair, cost.counts, list(cost.lines.items())) for pair, cost in recording.costs.items()]
    plain["texts"] = list(recording.texts.items())
    arrays = {f"{x}.{name}": _packed(getattr(getattr(recording, x), name)) for x in _LAUNCHES for name in _ARRAYS}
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
        for x in _LAUNCHES:
            plain[x] = Samples(**{name: _unpacked(stored[f"{x}.{name}"], dtype) for name, dtype in _ARRAYS.items()})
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
        save(thinned(profile._findings.recording), folder / f"{name}.npz")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else FOLDER)
