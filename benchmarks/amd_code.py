"""Counts the main loop's instructions in the plain matmul and attention for gfx942, beside Triton's. Needs no GPU.

python benchmarks/amd_code.py
"""

import re
from collections import Counter
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import tilewright as tw

EXAMPLES = Path(__file__).parents[1] / "examples"
KINDS = {"MFMAs": "v_mfma", "LDS accesses": "ds_", "Global loads": "(buffer|global)_load", "Spill accesses": "scratch_"}


@triton.jit
def matmul(a, b, c, M, N, K, a_row, b_row, c_row, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    cols = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        at = k + tl.arange(0, BK)
        x = tl.load(a + rows * a_row + at[None, :], mask=(rows < M) & (at[None, :] < K), other=0.0)
        acc = tl.dot(x, tl.load(b + at[:, None] * b_row + cols, mask=(at[:, None] < K) & (cols < N), other=0.0), acc)
    tl.store(c + rows * c_row + cols, acc.to(tl.bfloat16), mask=(rows < M) & (cols < N))


@triton.jit
def attention(q, k, v, o, S, scale, head, row, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    rows, along, start = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None], tl.arange(0, D), tl.program_id(1) * head
    query = tl.load(q + start + rows * row + along[None, :], mask=rows < S, other=0.0)
    top, total = tl.full((BM,), float("-inf"), tl.float32), tl.zeros((BM,), tl.float32)
    acc = tl.zeros((BM, D), tl.float32)
    for col in range(0, S, BN):
        keys = col + tl.arange(0, BN)
        key = tl.load(k + start + keys[None, :] * row + along[:, None], mask=keys[None, :] < S, other=0.0)
        scores = tl.where(keys[None, :] < S, tl.dot(query, key) * (scale * 1.44269504), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.math.exp2(scores - new_top[:, None]), tl.math.exp2(top - new_top)
        top, total = new_top, total * decay + tl.sum(p, 1)
        value = tl.load(v + start + keys[:, None] * row + along[None, :], mask=keys[:, None] < S, other=0.0)
        acc = tl.dot(p.to(tl.bfloat16), value, acc * decay[:, None])
    tl.store(o + start + rows * row + along[None, :], (acc / total[:, None]).to(tl.bfloat16), mask=rows < S)


def of_triton(function, tiles: dict[str, int], warps: int, **options: int) -> str:
    """With what its launcher would find of aligned tensors under 2 GB."""
    pointers = {"a", "b", "c", "q", "k", "v", "o"}
    kinds = dict.fromkeys(tiles, "constexpr") | dict.fromkeys(pointers, "*bf16") | {"scale": "fp32"}
    signature = {name: kinds.get(name, "i32") for name in function.arg_names}
    facts = {
        (i,): [["tt.divisibility", 16], *[["tt.pointer_range", 32]] * (name in pointers)]
        for i, name in enumerate(signature)
        if name not in tiles and name != "scale"
    }
    source, target = ASTSource(function, signature, tiles, facts), GPUTarget("hip", "gfx942", 64)
    return triton.compile(source, target=target, options={"num_warps": warps, **options}).asm["amdgcn"]


def of_ours(name: str, tiles: dict[str, int], warps: int) -> str:
    source = re.sub(r"warps=.*", f"warps={warps}", (EXAMPLES / f"{name}.tile").read_text(encoding="utf-8"))
    return tw.compile(source, target="gfx942")[name].build(**tiles).asm


def counts(assembly: str) -> dict[str, int]:
    """The main loop is the first that has an MFMA."""
    labels = {found[1]: found.start() for found in re.finditer(r"(?m)^(\.LBB\w+):", assembly)}
    jumps = re.finditer(r"s_c?branch\w* (\.LBB\w+)", assembly)
    loops = [(labels[jump[1]], -jump.end()) for jump in jumps if "v_mfma" in assembly[labels[jump[1]] : jump.end()]]
    start, end = min(loops)
    opcodes = Counter(re.findall(r"(?m)^\s+([a-z]\w+)", assembly[start:-end]))
    found = {kind: sum(n for opcode, n in opcodes.items() if re.match(x, opcode)) for kind, x in KINDS.items()}
    return found | {"VGPRs": int(re.findall(r"\.vgpr_count:\s+(\d+)", assembly)[0])}


def main() -> None:
    for function, tiles, warps in (
        (matmul, {"BM": 128, "BN": 128, "BK": 64}, 4),
        (matmul, {"BM": 128, "BN": 256, "BK": 64}, 8),
        (attention, {"D": 128, "BM": 128, "BN": 64}, 4),
        (attention, {"D": 128, "BM": 128, "BN": 128}, 8),
    ):
        print(function.__name__, tiles, f"{warps} warps")
        print("  ours           ", counts(of_ours(function.__name__, tiles, warps)))
        print("  Triton, 16x16  ", counts(of_triton(function, tiles, warps, matrix_instr_nonkdim=16)))
        print("  Triton, default", counts(of_triton(function, tiles, warps)))


if __name__ == "__main__":
    main()
