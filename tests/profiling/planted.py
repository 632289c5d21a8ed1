"""Calls of the kernels in `planted.tile`, at sizes that fill a GPU."""

from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray

SOURCE = Path(__file__).with_suffix(".tile").read_text()
HEAVY_BLOCK = 77


def line_of(mark):
    (number,) = (n for n, text in enumerate(SOURCE.splitlines(), 1) if text.endswith(f"# {mark}"))
    return number


def ones(*shape, dtype=np.float32):
    return DeviceArray.of(np.ones(shape, dtype))


def matrices(rows, depth):
    return ones(rows, depth, dtype=ml_dtypes.bfloat16), ones(depth, rows, dtype=ml_dtypes.bfloat16)


def ragged():
    lengths = np.full(256, 16 << 10, np.int32)
    lengths[HEAVY_BLOCK] *= 10
    return ones(256, 160 << 10), DeviceArray.of(lengths)


ARGUMENTS = {
    "ring": lambda: [ones(1 << 18, 64)],
    "unpipelined": lambda: matrices(2048, 2048),
    "epilogue": lambda: matrices(4096, 256),
    "ragged": ragged,
}


def profile(name, **statics):
    return tw.compile(SOURCE)[name].profile(*ARGUMENTS[name](), **statics)


def top_line(found, role):
    (lines,) = (each["lines"] for each in found["roles"] if each["name"] == role)
    return max(lines, key=lambda line: line["share"])


def check_ring(found):
    assert (found["bound"]["kind"], found["bound"]["line"]) == ("latency", line_of("the consumer's wait"))
    assert f"the ring of line {line_of('the ring')} has 1 stage)" in found["bound"]["sentence"]
    assert top_line(found, "consumer")["shares"]["full"] > 0.6
    producer = top_line(found, "producer")
    assert producer["line"] == line_of("the producer's wait") and producer["shares"]["empty"] > 0.6


def check_epilogue(found):
    assert (found["bound"]["kind"], found["bound"]["line"]) == ("arithmetic", line_of("the epilogue"))
    assert found["usage"]["arithmetic_unit"] == "special" and top_line(found, "consumer")["shares"]["work"] > 0.6


def check_ragged(found):
    assert (found["bound"]["kind"], found["bound"]["line"]) == ("last wave", line_of("the uneven loop"))
    longest = found["longest_block"]
    assert (longest["block"], longest["line"]) == (HEAVY_BLOCK, line_of("its load"))
    assert (longest["loop"]["iterations"], longest["loop"]["median_iterations"]) == (160, 16)


def check_unpipelined(found):
    assert (found["bound"]["kind"], found["bound"]["line"]) == ("latency", line_of("the loads"))


CHECKS = {"ring": check_ring, "unpipelined": check_unpipelined, "epilogue": check_epilogue, "ragged": check_ragged}
