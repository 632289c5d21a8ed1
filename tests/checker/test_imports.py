import pytest
from running import module_of

from tilewright.lang.codes import Code
from tilewright.lang.errors import CompileError
from tilewright.library import standard_source
from tilewright.semantic.ir.dtypes import BF16

KERNEL = "kernel k(): pass\n"


def faults(text, **files):
    with pytest.raises(CompileError) as caught:
        module_of(text, **files)
    return [(fault.code, fault.file, fault.line) for fault in caught.value.diagnostics]


def constant(module, name):
    return module.kernels["k"].namespace.values[name]


def test_a_file_that_two_others_import_is_loaded_once():
    files = {"base": "const N = 3\nfn area(n): return n * N\n", "left": "from base import area as f\nconst A = f(2)\n"}
    module = module_of("import left\nimport base as b\nconst X = left.A + b.area(10), [bf16, 0.5]\n" + KERNEL, **files)
    assert constant(module, "X") == (36, (BF16, 0.5))
    assert [source.name for source in module.sources] == ["test.tile", "left.tile", "base.tile"]


def test_a_constant_may_call_functions_with_loops():
    text = "const A = f(B)\nconst B = 100\nfn f(n):\n    t = 0\n    for i in range(n): t += i\n    return t\n"
    assert constant(module_of(text + KERNEL), "A") == 4950


def test_a_cycle_is_reported_where_it_closes():
    assert faults("import a\n", a="import b\n", b="\nimport a\n") == [(Code.IMPORT, "b.tile", 2)]


def test_an_error_in_an_imported_file_is_reported_there_once():
    found = faults("from a import f\nfrom a import g\nconst X = f(y)\n", a="fn f(x):\n    return z\nfn g(): pass\n")
    assert found == [(Code.UNKNOWN_NAME, "a.tile", 2), (Code.UNKNOWN_NAME, "test.tile", 3)]


def test_an_unknown_name_does_not_hide_the_other_errors():
    text = "kernel k(x: &f32[8]):\n    a = laod(x)\n    store(x, 1)\n    b = a + 1\n    c = arange(100)\n"
    assert [(code, line) for code, _, line in faults(text)] == [
        (Code.UNKNOWN_NAME, 2),
        (Code.READ_ONLY, 3),
        (Code.EXTENT, 5),
    ]


def test_imports_nest_only_so_deep():
    assert [fault[0] for fault in faults("import m0\n", **{f"m{i}": f"import m{i + 1}\n" for i in range(99)})] == [
        Code.LIMIT
    ]


@pytest.mark.parametrize("path", ["std.nothing", "ring", "std..ring", "std.ring/../ring", "__init__"])
def test_the_library_has_only_its_own_modules(path):
    assert standard_source(path) is None
