"""After Ctrl-C at any point of a first call, the same call works."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from cases import EXAMPLES

from tilewright.lang.interrupts import uninterrupted

INTERRUPTED = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)

def first_call():
    import tilewright as tw, numpy as np
    add, x = tw.load("add.tile").add, np.ones(64, "f4")
    assert {call}

def interrupt(frame, event, argument):
    if {moment}:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGINT)

sys.setprofile(interrupt)
try:
    first_call()
except KeyboardInterrupt:
    first_call()
    print("interrupted, and then right")
"""
NATIVE_HANDLER = """
import faulthandler, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.register(signal.SIGINT, all_threads=False)

import tilewright as tw, numpy as np
signal.raise_signal(signal.SIGINT)
add, x = tw.load("add.tile").add, np.ones(64, "f4")
assert {call}
signal.raise_signal(signal.SIGINT)
"""
ON_CPU, FOR_GPU = "add(x, x)[0] == 2", "add.build().cubin"


def run_afresh(code, cache):
    paths = {"TILEWRIGHT_CACHE": str(cache), "PYTHONPATH": str(EXAMPLES.parent)}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=EXAMPLES, env=os.environ | paths, capture_output=True, text=True)


def at_end_of(module):
    return f"event == 'return' and frame.f_code.co_name == '<module>' and frame.f_globals.get('__name__') == {module!r}"


def in_call_of(function):
    return f"event == 'call' and frame.f_code.co_name == {function!r}"


@pytest.mark.parametrize(
    ("call", "moment"),
    [
        (ON_CPU, at_end_of("mlir._mlir_libs")),
        (FOR_GPU, at_end_of("mlir.dialects._arith_ops_gen")),
        (FOR_GPU, in_call_of("_stringAttr")),
        ("__import__('tilewright.library').library.softmax", at_end_of("numpy._core.multiarray")),
    ],
    ids=["importing MLIR", "importing a dialect", "a call back from MLIR", "NumPy"],
)
def test_the_call_works_after_an_interrupt(call, moment, tmp_path):
    done = run_afresh(INTERRUPTED.format(call=call, moment=moment), tmp_path)
    assert (done.returncode, done.stdout) == (0, "interrupted, and then right\n"), done.stderr


def test_a_handler_that_was_installed_from_c_outlives_the_import_and_the_first_compile(tmp_path):
    done = run_afresh(NATIVE_HANDLER.format(call=f"{ON_CPU} and {FOR_GPU}"), tmp_path)
    assert (done.returncode, done.stderr.count("Stack (most recent call first)")) == (0, 2), done.stderr


@pytest.fixture
def events():
    """The program's own handler adds to it."""
    found = []
    before = signal.signal(signal.SIGINT, lambda *_: found.append("handled"))
    yield found
    signal.signal(signal.SIGINT, before)


def test_the_handler_runs_once_after_the_outermost_section_even_if_that_fails(events):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(ValueError), uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        events.append("finished")
        raise ValueError
    assert events == ["finished", "handled"] and signal.getsignal(signal.SIGINT) is handler


def test_an_ignored_signal_stays_ignored(events):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with uninterrupted():
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_another_thread_leaves_the_handler_alone(events):
    with ThreadPoolExecutor(1) as pool:
        inside = pool.submit(uninterrupted()(signal.getsignal), signal.SIGINT).result()
    assert inside is signal.getsignal(signal.SIGINT)
