"""How types, numbers and users' text are written in C."""

from __future__ import annotations

from tilewright.semantic.ir import numerics
from tilewright.semantic.ir.dtypes import BOOL, F32, F64, DType
from tilewright.semantic.ir.numerics import Number

_KEYWORDS = """alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const
    const_cast consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum explicit
    export extern false float for friend goto if inline int linux long main mutable namespace new noexcept not not_eq
    nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
    sizeof static static_assert static_cast struct switch template this thread_local throw true try typedef typeid
    typename typeof union unix unsigned using virtual void volatile while xor xor_eq"""
_RESERVED = ("_", "tw_", "TW_", "arg_", "dim_")


def is_free_name(name: str) -> bool:
    """Whether an exported function may have this name, which must be free in C, in C++ and in the launcher."""
    return name.isascii() and name.isidentifier() and name not in _KEYWORDS.split() and not name.startswith(_RESERVED)


def is_narrow(dtype: DType) -> bool:
    """Whether the dtype is a float that C lacks, and so is passed as its bits."""
    return dtype.is_float and dtype not in (F32, F64)


def type_of(dtype: DType) -> str:
    if dtype in (F32, F64):
        return "float" if dtype is F32 else "double"
    return f"{'' if dtype.is_signed else 'u'}int{8 * dtype.bytes}_t"


def argument_type(dtype: DType) -> str:
    return "bool" if dtype is BOOL else type_of(dtype)


def literal(number: Number, dtype: DType) -> str:
    value = numerics.from_number(number, dtype)
    if dtype in (F32, F64):
        special = {"inf": "__builtin_inf()", "-inf": "-__builtin_inf()", "nan": '__builtin_nan("")'}
        return special.get(text := float(value).hex(), text)
    whole = int.from_bytes(value.tobytes(), "little", signed=dtype.is_signed)
    return "INT64_MIN" if whole == -(1 << 63) else f"{whole}{'' if whole < 1 << 63 else 'u'}"


def string(text: str) -> str:
    """A C string literal. Octal escapes never absorb the next character, and `?` is escaped to avoid trigraphs."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'


def comment(lines: list[str]) -> str:
    """A C comment, escaped so that nothing in the lines can end it, open another, or join two lines."""
    safe = []
    for line in lines:
        text = "".join(c if " " <= c <= "~" else ascii(c)[1:-1] for c in line)
        while any(pair in text for pair in ("*/", "/*", "??")):
            text = text.replace("*/", "* /").replace("/*", "/ *").replace("??", "? ?")
        safe.append(f" * {text}".rstrip() + ("." if text.rstrip().endswith("\\") else ""))
    return "\n".join(["/*", *safe, " */"])


def byte_array(name: str, data: bytes) -> str:
    rows = (",".join(map(str, data[at : at + 32])) + "," for at in range(0, len(data), 32))
    return "\n".join([f"static const unsigned char {name}[] __attribute__((aligned(16))) = {{", *rows, "};"])
