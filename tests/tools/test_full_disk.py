"""With no room to write, the error says so, and every file stays as it was."""

import errno
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import skips
from cases import EXAMPLES
from click.testing import CliRunner

import tilewright as tw
from tilewright.lang.files import write_file, write_files
from tilewright.lowering.backends.nvidia import assembler
from tilewright.runtime.tuning.winners import Case, Winners
from tilewright.tools import doctor
from tilewright.tools.cli import tile


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    shutil.copy(EXAMPLES / "add.tile", ".")
    Path("list.json").write_text('[{"BLOCK": 128}, {"BLOCK": 256}]')


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextmanager
def room_for(size_bytes):
    """The system then fails a longer write halfway, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)  # An import would leave half a `.pyc` behind.
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run(line, status=0):
    done = CliRunner().invoke(tile, line.split(), catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def files(under="."):
    return {path: path.read_bytes() for path in Path(under).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("build add.tile -o", "a.ptx"),
        ("build add.tile -o", "a.c"),
        ("build add.tile --configs list.json -o", "a.twb"),
        ("explain add.tile -o", "a.html"),
        ("run add.tile -D N=8 --simulate -o", "results"),
        ("run add.tile -D N=8 --trace", "a.json"),
        ("bench add.tile --target cpu --sweep N=8,16 --repeats 1 --plot", "a.svg"),
        ("layout blocked([1],[32],[4],[0]) --shape 128 -o", "a.svg"),
    ],
)
def test_an_output_that_does_not_fit_leaves_the_old_one(line, output):
    run(f"{line} {output}")
    before = files()
    with room_for(8):
        done = run(f"{line} {output}", 2)
    assert f"error: {output}" in done.stderr and "File too large" in done.stderr
    assert files() == before


def test_a_picture_that_does_not_fit_leaves_the_old_one():
    (picture := tw.layout("blocked([1],[32],[4],[0])").draw([128])).save("a.svg")
    before = files()
    with room_for(8), pytest.raises(OSError, match=r"a\.svg"):
        picture.save("a.svg")
    assert files() == before


def test_no_file_is_replaced_until_all_are_written():
    write_files([(Path("a"), b"old"), (Path("b"), b"old")])
    before = files()
    with room_for(8), pytest.raises(OSError, match="'b'"):
        write_files([(Path("a"), b"new"), (Path("b"), bytes(9))])
    assert files() == before


def test_links_permissions_and_open_streams_are_kept():
    Path("real").touch(0o640), Path("link").symlink_to("real")
    write_file(Path("link"), b"new")
    assert Path("link").is_symlink() and Path("real").read_bytes() == b"new"
    assert Path("real").stat().st_mode & 0o777 == 0o640
    with open("real", "rb") as stream:
        write_file(Path(f"/dev/fd/{stream.fileno()}"), b"newer")
        assert stream.read() == b"newer"
        Path("to_stream").symlink_to(f"/dev/fd/{stream.fileno()}")
        write_file(Path("to_stream"), b"newest")
        assert os.pread(stream.fileno(), 9, 0) == b"newest"
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as stream:
        write_file(Path("pipe"), b"piped")
        assert stream.read() == b"piped"


def test_hard_links_are_kept_even_through_a_full_disk():
    Path("a").write_bytes(b"old"), Path("b").hardlink_to("a")
    with room_for(8), pytest.raises(OSError, match="'a'"):
        write_file(Path("a"), bytes(9))
    assert files()[Path("b")] == b"old"
    for data in b"longer", b"s":
        write_file(Path("a"), data)
        assert Path("b").read_bytes() == data


def test_a_mount_point_is_written_in_place(monkeypatch):
    def busy(*paths):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    before = files()
    monkeypatch.setattr(Path, "replace", busy)
    write_file(Path("list.json"), b"new")
    assert files() == before | {Path("list.json"): b"new"}


@contextmanager
def unprivileged():
    """Permissions do not bind root."""
    os.seteuid((before := os.geteuid()) or 65534)
    try:
        yield
    finally:
        os.seteuid(before)


@pytest.mark.parametrize("mode", [0o555, 0o777, 0o1777], ids=["read-only", "open to all", "sticky"])
def test_the_permissions_of_a_file_decide_and_not_those_of_its_folder(mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Only its owner may enter `tmp_path`.
        writable, locked = Path(folder, "writable"), Path(folder, "locked")
        writable.touch(), writable.chmod(0o666), locked.touch(0o444), os.chmod(folder, mode)
        with unprivileged():
            write_file(writable, b"new")
            with pytest.raises(PermissionError, match="locked"):
                write_file(locked, b"new")
        assert files(folder) == {writable: b"new", locked: b""} and writable.stat().st_uid == os.geteuid()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason=skips.NO_FULL_DEVICE)
@pytest.mark.parametrize("line", ["--version", "check add.tile"])
def test_standard_output_that_is_full(line):
    environment = os.environ | {"PYTHONUNBUFFERED": "", "PYTHONPATH": str(EXAMPLES.parent)}
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "tilewright", *line.split()]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True, env=environment)
    assert (done.returncode, done.stderr) == (2, "error: the output: No space left on device\n")


def assert_blames_the_machine(build, words):
    with pytest.raises(tw.Error, match=words) as caught:
        _ = build.cubin
    assert not isinstance(caught.value, tw.CompileError) and "inline_ptx" not in str(caught.value)


def test_no_room_for_the_ptx_or_for_the_cubin(empty_cache):
    whole = tw.load("add.tile", target="sm_90a").add.build().binary
    shutil.rmtree(empty_cache)
    build = tw.load("add.tile", target="sm_90a").add.build()
    assert len(whole.assembly) < len(whole.code) - 1
    for size_bytes in 8, len(whole.code) - 1:
        with room_for(size_bytes):
            assert_blames_the_machine(build, "temporary files cannot be written.*TMPDIR")
    assert build.cubin == whole.code


def replace_ptxas(monkeypatch, tmp_path, script):
    """`script` runs after the real one, in its folder."""
    (path := tmp_path / "ptxas").write_text(f'#!/bin/sh\n"{assembler.ptxas()}" "$@" || exit\n{script}\n')
    path.chmod(0o755)
    assembler.libdevice()
    monkeypatch.setattr(assembler, "ptxas", lambda: path)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("truncate -s -1 kernel.cubin", "cut short.*disk is full"),
        ("truncate -s 0 kernel.cubin", "cut short.*disk is full"),
        ("echo \"ptxas fatal   : Failed to write to outp file 'kernel.cubin'\" >&2; exit 255", "disk is full"),
        ("echo \"ptxas fatal   : Output file 'kernel.cubin' could not be opened\" >&2; exit 255", "disk is full"),
        ("kill -KILL $$", "stopped by SIGKILL"),
    ],
    ids=["13.0 short", "13.0 empty", "later releases", "no inode", "out of memory"],
)
def test_each_way_that_ptxas_fails_for_lack_of_room(monkeypatch, tmp_path, empty_cache, script, words):
    replace_ptxas(monkeypatch, tmp_path, script)
    assert_blames_the_machine(tw.load("add.tile").add.build(), words)
    assert not files(empty_cache)


def test_a_bundle_does_not_lose_the_entries_that_met_a_full_disk(monkeypatch, tmp_path, empty_cache):
    run("build add.tile --configs list.json")
    before = files()
    next(iter(files(empty_cache))).unlink()
    replace_ptxas(monkeypatch, tmp_path, "truncate -s 0 kernel.cubin")
    assert "disk is full" in run("build add.tile --configs list.json", 1).stderr and files() == before


def test_the_cpu_needs_no_room(empty_cache):
    with room_for(0):
        assert tw.load("add.tile").add(np.ones(3, "f4"), np.ones(3, "f4")).tolist() == [2, 2, 2]


def test_a_tuning_result_that_does_not_fit_leaves_the_old_one(empty_cache):
    case, winners = Case("gpu", "sm_90a", {}, {}, {}, []), Winners("k", "text")
    winners.put(case, {"BLOCK": 1}, 1.0)
    before = files(empty_cache)
    with pytest.warns(tw.CompileWarning, match="was not stored"), room_for(8):
        winners.put(case, {"BLOCK": 2}, 1.0)
    assert files(empty_cache) == before and winners.get(case) == {"BLOCK": 2}


def test_doctor_finds_a_full_cache(empty_cache):
    with room_for(8):
        found = doctor._cache()
    assert found.state is doctor.State.BROKEN and str(empty_cache) in found.text


@pytest.mark.parametrize(("size_bytes", "name"), [*((size, "add.twb") for size in (0, 1, 3, 20, -1)), (3, "ADD.TWB")])
def test_a_bundle_that_was_cut_short_is_refused_and_can_be_built_again(size_bytes, name):
    run(build := f"build add.tile --configs list.json -o {name}")
    (path := Path(name)).write_bytes(path.read_bytes()[:size_bytes])
    with pytest.raises(tw.Error, match=f"the bundle {name} is damaged.*build it again"):
        tw.load(path)
    assert "is a bundle" in run(f"check {name}", 2).stderr
    run(build)
    assert [kernel.name for kernel in tw.load(path)] == ["add"]
