import json
from xml.etree import ElementTree

import fake_cuda
import pytest
from cases import EXAMPLES
from click.testing import CliRunner

from tilewright.tools.cli import tile


def bench(line, status=0, file="add.tile"):
    done = CliRunner().invoke(tile, ["bench", str(EXAMPLES / file), *line.split()], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done.output


@pytest.fixture
def gpu(monkeypatch):
    """Every call takes 2 us on it. It moves 1,000 GB/s, and its clock is 1 GHz."""
    return fake_cuda.install(monkeypatch)


def test_bandwidth_is_a_share_of_the_gpus(gpu):
    assert "600 GB/s, 60% of the GPU's 1,000, counting each tensor once" in bench("-D N=100000 --repeats 1")
    assert "100 GB/s, 10% of the GPU's 1,000\n" in bench("-D N=100000 --repeats 1 --bytes 2*N")


def test_flops_are_a_share_of_the_tensor_cores(gpu):
    (point,) = json.loads(bench("--sweep M=N=K=64 --repeats 1 --flops 2*M*N*K --json", file="matmul_async.tile"))
    assert point["point"] == {"M": 64, "N": 64, "K": 64} and point["flops"] == 2 * 64**3
    assert point["peak_flops_per_second"] == 4096e9 * gpu.attributes["MULTIPROCESSOR_COUNT"]


def test_no_share_is_claimed_for_the_cpu():
    assert "%" not in bench("--target cpu -D N=100 --repeats 1 --flops N")


@pytest.mark.parametrize("sweep, sizes", [("3,5", [3, 5]), ("4..20", [4, 8, 16]), ("4..20+8", [4, 12, 20])])
def test_a_sweep_lists_doubles_or_counts(gpu, sweep, sizes):
    points = json.loads(bench(f"--sweep N={sweep} --repeats 1 --json"))
    assert [(point["point"]["N"], point["bytes"]) for point in points] == [(n, 12 * n) for n in sizes]


def test_a_point_that_fails_leaves_the_rest_in_the_table_and_the_plot(gpu, tmp_path):
    table = bench(f"--sweep N=1000,2000 --sweep BLOCK=17,128 --repeats 1 --plot {tmp_path / 'p.svg'}", status=1)
    rows = [line.split() for line in table.splitlines()[2:]]
    assert [row[2] for row in rows] == ["failed:", "2", "failed:", "2"]
    assert rows[3] == ["2000", "128", "2", "us", "12", "1%", "#" * 24] and rows[1][-1] == "#" * 12
    words = [each.text for each in ElementTree.parse(tmp_path / "p.svg").iter()]
    assert {"BLOCK=128", "2000", "GB/s", "the GPU's limit"} <= set(words)


@pytest.mark.parametrize(
    "line, status, words",
    [
        ("--sweep N", 2, "NAME=1,2,3"),
        ("--sweep N=8..4", 2, "not a list"),
        ("--sweep N=0..4", 2, "not a list"),
        ("--sweep N=1..4+0", 2, "not a list"),
        ("--sweep N=1..999999999999+1", 2, "1,000 points"),
        ("--sweep N=1,2 -D N=3", 2, "also given"),
        ("--sweep BLOK=1,2", 2, "did you mean `BLOCK`"),
        ("--sweep BLOCK=17,19", 1, "extent 17"),
        ("--plot p.svg", 2, "needs a --sweep"),
        ("--flops 2*K", 2, "`K` is not a size"),
        ("--flops 2*", 2, "cannot work out"),
        ("--flops T", 2, "not an amount"),
    ],
)
def test_mistakes_get_a_message(line, status, words):
    assert words in bench(f"--target cpu --repeats 1 {line}", status)
