import os
import subprocess
import sys
from dataclasses import replace

import pytest
from cases import EXAMPLES
from click.testing import CliRunner
from kernel_texts import kernel_of

import tilewright as tw
from tilewright.lowering.abi import Interface, Printed, Site, SiteKind, Slot, SlotKind, TensorMap
from tilewright.runtime.builds import cache
from tilewright.runtime.tuning.winners import Case, Winners
from tilewright.tools.cli import tile

SITE = Site(SiteKind.PRINT, "é.tile", 3, "print('\n', x)", None, ("text", Printed("f32", (2, 2))))
INTERFACE = Interface(
    "k", 128, 64, (Slot(SlotKind.STRIDE, "x", 1),), (TensorMap("x", "f16", (1, 0), (8, 8), 0),), (SITE,)
)
BINARY = cache.Binary(INTERFACE, "ptx\ntext", b"\x7fELF\n\0", 32, ("registers spilled",), 1, 72)
KEY = cache.digest_of("key")
BUILD = f"""
import sys, tilewright as tw
tw.load({str(EXAMPLES / "add.tile")!r}).add.build().cubin
print("mlir" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_comes_back_whole():
    assert cache.read(KEY) is None
    cache.write(KEY, BINARY)
    assert cache.read(KEY) == BINARY


def test_any_damage_is_a_miss(folder):
    cache.write(KEY, BINARY)
    (path,) = folder.iterdir()
    data = path.read_bytes()
    for at in range(0, len(data), 7):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            path.write_bytes(damaged)
            assert cache.read(KEY) is None


def test_a_folder_that_cannot_be_made_is_a_miss(folder):
    folder.write_text("a file in the way")
    assert kernel_of("add").build().cubin


def test_an_entry_that_is_cut_short_is_compiled_again(folder):
    cubin = kernel_of("add").build().cubin
    (path,) = folder.iterdir()
    path.write_bytes((whole := path.read_bytes())[: len(whole) // 2])
    assert kernel_of("add").build().cubin == cubin and path.read_bytes() == whole


def test_a_folder_that_cannot_be_written_is_a_miss(folder, monkeypatch):
    """Permission bits do not stop root, so the refusal is made by hand."""

    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(os, "replace", refuse)
    assert kernel_of("add").build().cubin and not list(folder.iterdir())


def test_every_write_keeps_the_bound_and_clears_dead_drafts(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1")
    folder.mkdir()
    dead, live = (folder / f"{KEY}.build.{name}.draft" for name in ("dead", "live"))
    dead.touch(), live.touch(), os.utime(dead, (0, 0))
    for number in range(6):
        cache.write(cache.digest_of(number), replace(BINARY, code=bytes(300_000)))
    assert len(cache.entries()) == 3 and live.exists() and not dead.exists()


def test_clearing_spares_tuning_results_and_other_files(folder):
    def run(*options):
        return CliRunner().invoke(tile, ["cache", *options], catch_exceptions=False).stdout

    assert "0 builds" in run() and not folder.exists()
    cache.write(KEY, BINARY)
    tuned = Winners("k", "text").put(Case("gpu", "sm_90a", {}, {}, {}, []), {"BLOCK": 1}, 1.0)
    own = [folder / "notes.build", tuned.with_name("notes.json")]
    for path in own:
        path.touch()
    assert f"1 build, 0.0 of 1,024 MiB, in {folder}\n1 tuning result in" in run()
    assert "removed 1 build\n0 builds" in run("--clear") and tuned.exists()
    assert "removed 1 tuning result" in run("--clear-tuning") and not tuned.exists()
    assert all(path.exists() for path in own)


def test_the_sweep_keeps_what_was_used_last(folder):
    keys = [cache.digest_of(n) for n in range(3)]
    for age, key in enumerate(keys):
        cache.write(key, BINARY)
        os.utime(path := folder / f"{key}.build", (age, age))
    (folder / "notes.build").write_text("not ours")
    cache.read(keys[0])
    cache.evict(2 * path.stat().st_size)
    assert {path.stem for path in folder.iterdir()} == {keys[0], keys[2], "notes"}


def test_eight_processes_share_one_entry_and_a_hit_needs_no_mlir(folder):
    racing = [subprocess.Popen([sys.executable, "-c", BUILD], stdout=subprocess.DEVNULL) for _ in range(8)]
    assert [process.wait() for process in racing] == [0] * 8
    assert len(list(folder.iterdir())) == 1
    assert subprocess.check_output([sys.executable, "-c", BUILD], text=True) == "False\n"


def test_the_key_covers_imports_parameters_target_and_options(tmp_path, folder):
    main = tmp_path / "main.tile"
    main.write_text(
        "from part import V\nkernel k[W: int = 1](y: &mut i32[1]):\n    launch grid=1\n    store(y[0], V + W)"
    )

    def entries(v, w=1, **settings):
        (tmp_path / "part.tile").write_text(f"const V = {v}\n")
        assert str(v + w) in tw.load(main, **settings).k.build(W=w).ptx
        return len(list(folder.iterdir()))

    assert [entries(1234), entries(1234), entries(4321), entries(4321, 2)] == [1, 1, 2, 3]
    assert [entries(4321, target="sm_86"), entries(4321, debug=True)] == [4, 5]


def test_a_hit_repeats_the_warnings(monkeypatch):
    monkeypatch.setattr(cache, "read", lambda key: BINARY)
    with pytest.warns(tw.CompileWarning, match="registers spilled") as caught:
        assert kernel_of("add").build().cubin == BINARY.code
    assert caught[0].filename == __file__


def test_only_a_hit_imports_cattrs():
    command = [sys.executable, "-c", BUILD.replace("mlir", "cattrs")]
    assert [subprocess.check_output(command, text=True) for _ in range(2)] == ["False\n", "True\n"]


def test_without_cattrs_a_hit_compiles_again_and_says_why():
    command = [sys.executable, "-c", "import sys; sys.modules['cattrs'] = None" + BUILD]
    done = [subprocess.run(command, capture_output=True, text=True, check=True) for _ in range(2)][-1]
    assert done.stdout == "True\n" and "pip install cattrs" in done.stderr
