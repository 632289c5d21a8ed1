"""The generated gradients of the plain examples agree with PyTorch's `float64` gradients of the same formulas."""

from itertools import product

import pytest
from cases import EXAMPLES, example
from sampling import in_sample

import tilewright as tw
from tilewright.runtime.gradients import gradient_of

pytestmark = pytest.mark.usefixtures("unoptimized_native_code")
torch = pytest.importorskip("torch")
F = torch.nn.functional
BF16, F16, F32, F64, INF = torch.bfloat16, torch.float16, torch.float32, torch.float64, float("inf")
ROUNDING = {BF16: 2**-8, F16: 2**-11, F32: 2**-21, F64: 2**-48}
"""The relative error of a norm that one rounding can give. For the wide dtypes it also allows for a long sum."""
TABLE = {}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def case(name, dtype, shapes, roundings=1, tiles="", **others):
    """Declares a formula for `file` or `file.kernel`, with a suffix after a `-`.

    In `shapes`, `n` is 1 on the CPU and 5 on a GPU, and a dtype may follow the extents. `others` are the remaining
    arguments, or functions of `n` that make them. `tiles` apply only on the CPU, so a GPU runs the default ones.
    """

    def declare(formula):
        TABLE[name] = dtype, shapes, roundings, eval(f"dict({tiles})"), others, formula
        return formula

    return declare


def attended(scores, seen, v):
    return scores.masked_fill(~seen, -INF).softmax(-1) @ v


def distances(tokens):
    return torch.arange(tokens)[:, None] - torch.arange(tokens)


def heads(*names, tokens="45 * n"):
    return ", ".join(f"{name}=(2, 2, {tokens}, 32)" for name in names)


MNK, MN = "BM=16, BN=16, BK=16", "BM=16, BN=16"
case("add", F32, "x=(301 * n,), y=(301 * n,)", tiles="BLOCK=128")(lambda x, y: x + y)
case("softmax", F32, "x=(5 * n, 77 * n)")(lambda x: x.softmax(1))
case("softmax-bf16", BF16, "x=(5 * n, 77 * n)")(lambda x: x.softmax(1))
case("transpose.transpose", F32, "x=(70 * n, 33 * n)", 0)(lambda x: x.T)
case("transpose.transpose_explicit", F32, "x=(70 * n, 33 * n)", 0)(lambda x: x.T)
case("matmul", BF16, "a=(37 * n, 40 * n), b=(40 * n, 24 * n)", tiles=MNK)(lambda a, b: a @ b)
case("dgemm", F64, "a=(37 * n, 21 * n), b=(21 * n, 19 * n)", tiles=MNK)(lambda a, b: a @ b)
case("split_k", BF16, "a=(20 * n, 88 * n), b=(88 * n, 24 * n)", tiles=f"{MNK}, SPLITS=4")(lambda a, b: a @ b)


@case("linear", F16, "x=(2, 37 * n, 40 * n), w=(2, 24 * n, 40 * n), bias=(2, 24 * n)", tiles=MNK)
def linear(x, w, bias):
    return F.relu(x @ w.mT + bias[:, None])


@case("swiglu_gemm", BF16, "x=(37 * n, 40 * n), w1=(24 * n, 40 * n), w2=(24 * n, 40 * n)", tiles=MNK)
def swiglu_gemm(x, w1, w2):
    return F.silu(x @ w1.T) * (x @ w2.T)


@case(
    "lora_gemm", BF16, "x=(37 * n, 40 * n), w=(24 * n, 40 * n), down=(16, 40 * n), up=(24 * n, 16)", 1, MNK, scale=0.3
)
def lora_gemm(x, w, down, up, scale):
    return x @ w.T + scale * (x @ down.T) @ up.T


@case("attention-causal", F16, heads(*"qkv"), 2, MN, scale=0.2, CAUSAL=True)
@case("attention", BF16, heads(*"qkv"), 2, MN, scale=0.2, CAUSAL=False)
def attention(q, k, v, scale, CAUSAL):
    return attended(q @ k.mT * scale, (distances(q.shape[2]) >= 0) | (not CAUSAL), v)


GROUPED = "q=(1, 4, 45 * n, 32), k=(1, 2, 45 * n, 32), v=(1, 2, 45 * n, 32), slopes=(4, F32)"


@case("window_attention", F16, GROUPED, 2, MN, window=lambda n: 19 * n, scale=0.2)
def window_attention(q, k, v, slopes, window, scale):
    k, v, distance = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), distances(q.shape[2])
    return attended(q @ k.mT * scale - slopes[:, None, None] * distance, (distance >= 0) & (distance < window), v)


def for_both(*rows):
    return lambda n: torch.tensor([rows] * 2, dtype=torch.int32)


SPARSE = {
    "document": for_both(*[0] * 40, *[1] * 110),
    "whole_counts": for_both(0, 0, 1),
    "whole_blocks": for_both([0, 0, 0], [0, 0, 0], [1, 0, 0]),
    "edge_counts": for_both(1, 2, 2),
    "edge_blocks": for_both([0, 0, 0], [0, 1, 0], [0, 2, 0]),
}


@case("sparse_attention", F16, heads(*"qkv", tokens=150), 2, scale=0.2, BLOCK=64, BM=64, BN=32, WARPS=4, **SPARSE)
def sparse_attention(q, k, v, document, scale, **_):
    return attended(q @ k.mT * scale, (distances(150) >= 0) & (document[0] == document[0][:, None]), v)


PAGED = {"table": lambda n: torch.tensor([[2, 0], [3, 2]]).int(), "lengths": lambda n: torch.tensor([71, 100]).int()}


@case("mla_decode", F16, "q=(2, 20 * n, 48), cache=(4, 64, 48)", 2, "BH=16, BN=32", scale=0.2, L=32, R=16, **PAGED)
def mla_decode(q, cache, table, lengths, scale, L, R):
    rows = cache[table].flatten(1, 2)
    return attended(q @ rows.mT * scale, torch.arange(128) < lengths[:, None, None], rows[..., :L])


def score_gradients(q, k, v, do, lse, deltas, scale):
    p = torch.exp(q @ k.mT * scale - lse[..., None]).tril()
    return p, p * (do @ v.mT - deltas[..., None])


@case("attention_backward.queries", F16, heads(*"qkvo", "do") + ", lse=(2, 2, 45 * n, F32)", 2, MN, scale=0.1)
def queries(q, k, v, o, do, lse, scale):
    deltas = (do * o).sum(-1)
    return score_gradients(q, k, v, do, lse, deltas, scale)[1] @ k * scale, deltas


ROW_SUMS = ", lse=(2, 2, 45 * n, F32), deltas=(2, 2, 45 * n, F32)"


@case("attention_backward.keys", F16, heads(*"qkv", "do") + ROW_SUMS, 2, MN, scale=0.1)
def keys(q, k, v, do, lse, deltas, scale):
    p, ds = score_gradients(q, k, v, do, lse, deltas, scale)
    return ds.mT @ q * scale, p.mT @ do


ROTARY = "x=(2, 3 * n, 7 * n, 24), cosines=(3 * n, 12, F32), sines=(3 * n, 12, F32)"


@case("rotary", BF16, ROTARY, tiles="HEADS=4", INTERLEAVED=False)
@case("rotary-interleaved", F32, ROTARY, tiles="HEADS=4", INTERLEAVED=True)
def rotary(x, cosines, sines, INTERLEAVED):
    (u, v), c, s = (x[..., ::2], x[..., 1::2]) if INTERLEAVED else x.chunk(2, -1), cosines[:, None], sines[:, None]
    return torch.stack([u * c - v * s, v * c + u * s], -1 if INTERLEAVED else -2).flatten(-2)


@case("conv2d", F16, "x=(2, 5 * n, 4 * n, 24), filters=(8 * n, 3, 2, 24)", tiles=MNK, STRIDE=1, PAD=1)
@case("conv2d-strided", F32, "x=(1, 7 * n, 6 * n, 5), filters=(19, 3, 3, 5)", STRIDE=2, PAD=2, BM=16, BN=16, BK=16)
def conv2d(x, filters, STRIDE, PAD, **_):
    return F.conv2d(x.movedim(3, 1), filters.movedim(3, 1), None, STRIDE, PAD).movedim(1, 3)


@case("causal_conv1d", BF16, "x=(2, 19 * n, 40 * n), weight=(40 * n, 4), bias=(40 * n,)", tiles="BT=8, BD=32")
def causal_conv1d(x, weight, bias):
    return F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=len(bias))).mT


@case("stencil", F32, "u=(3 * n, 5 * n, 20 * n)", 2, "BZ=2, BY=4, BX=16", centre=0.4, side=0.1)
def stencil(u, centre, side):
    around = sum(F.pad(u, [1] * 6).roll(step, axis) for step in (-1, 1) for axis in range(3))
    return centre * u + side * around[1:-1, 1:-1, 1:-1]


def gates(*shape):
    return -0.3 * torch.rand(shape)


@case("selective_scan", F32, "x=(2, 19 * n, 20 * n)", 1, "BT=8, BD=16", g=lambda n: gates(2, 19 * n, 20 * n))
def selective_scan(x, g):
    decay = g.cumsum(1).exp()
    return decay * (x / decay).cumsum(1)


CHUNKED = ", ".join(f"{name}=(1, 37 * n, 2, 32)" for name in "qkv")


@case("chunk_linear", F16, CHUNKED, 2, "C=16", g=lambda n: gates(1, 37 * n, 2), scale=0.2, BV=16)
def chunk_linear(q, k, v, g, scale, BV):
    q, k, v, decay = (x.transpose(1, 2) for x in (q, k, v, g.cumsum(1)))
    return ((q @ k.mT * (decay[..., None] - decay[..., None, :]).exp()).tril() @ v * scale).transpose(1, 2)


def ids(n):
    return torch.randint(-1, 12, (41 * n,))


@case("embedding_grad.bag_sum", F32, "table=(11, 32)", ids=ids, starts=lambda n: torch.tensor([0, 3, 3, 38]) * n)
def bag_sum(table, ids, starts):
    rows = F.pad(table, (0, 0, 1, 1))[ids + 1]
    return torch.stack([rows[start:end].sum(0) for start, end in zip(starts, starts[1:])])


@case("embedding_grad.scatter_add", F32, "grad=(41 * n, 40 * n)", 0, "BD=32", ids=ids, V=11)
def scatter_add(ids, grad, V):
    return grad.new_zeros(V + 2, grad.shape[1]).index_add(0, ids + 1, grad)[1:-1]


@case("router_topk.router_topk", F32, "logits=(7 * n, 32)", TOP=4)
@case("router_topk.router_argmax", F32, "logits=(7 * n, 32)", TOP=4)
def router(logits, TOP):
    return logits.softmax(1).topk(TOP).values


ROUTED = {
    "slots": lambda n: F.pad(torch.randperm(74), (0, 118), value=74).int(),
    "experts": lambda n: torch.tensor([2, 0, -1]).int(),
}


@case(
    "moe_gemm", BF16, "x=(37, 40 * n), w=(3, 24 * n, 40 * n), weights=(74, F32)", TOP=2, BM=64, BN=32, BK=32, **ROUTED
)
def moe_gemm(x, w, weights, slots, experts, TOP, **_):
    chosen = experts[slots[:74].argsort() // 64]
    return torch.einsum("sk,snk,s->sn", x.repeat_interleave(TOP, 0), w[chosen], weights)


def whole(dtype, low, high, rows, columns):
    return lambda n: torch.randint(low, high, (rows * n, columns)).to(dtype)


INT8 = {"x": whole(torch.int8, -9, 9, 37, 48), "w": whole(torch.int8, -9, 9, 24, 48)}
FP8 = {"a": whole(torch.float8_e4m3fn, -4, 5, 37, 256), "b": whole(torch.float8_e4m3fn, -4, 5, 128, 256)}
INT4 = "x=(19 * n, 256), scales=(2, 24 * n), points=(2, 24 * n)"


@case("w8a8", BF16, "x_scales=(37 * n, F32), w_scales=(24 * n, F32), bias=(24 * n,)", 1, f"{MN}, BK=32", **INT8)
def w8a8(x, w, x_scales, w_scales, bias):
    return x.double() @ w.double().T * x_scales[:, None] * w_scales + bias


@case("fp8_blockwise", BF16, "a_scale=(37 * n, 2, F32), b_scale=(n, 2, F32)", tiles="BM=32, BN=64", **FP8)
def fp8_blockwise(a, b, a_scale, b_scale):
    return (a * a_scale.repeat_interleave(128, 1)) @ (b * torch.kron(b_scale, b.new_ones(128, 128))).T


@case("w4a16", BF16, INT4, 2, "BN=16", w=whole(torch.uint8, 0, 256, 24, 128))
def w4a16(x, w, scales, points):
    nibbles = torch.stack([w & 15, w >> 4], -1).flatten(1).T
    return x @ ((nibbles - points.repeat_interleave(128, 0)) * scales.repeat_interleave(128, 0))


def is_differentiable(x):
    return isinstance(x, float) or (torch.is_tensor(x) and x.dtype in ROUNDING)


def gradients_of(kernel, values, formula, device, tiles=(), modes=({},)):
    """Yields a name, its generated gradient and PyTorch's, for each argument in each mode."""
    wanted = [name for name, x in values.items() if is_differentiable(x)]
    placed = {name: x.to(device) if torch.is_tensor(x) else x for name, x in values.items()} | dict(tiles)
    call = kernel.header.classify((), placed)
    gradient = gradient_of(kernel, kernel.header.bind(call), wanted=wanted, device=call.device)
    found = gradient.forward(placed)
    weights = {name: torch.randn(found[name].shape).to(found[name].dtype) for name in gradient.results}

    wide = {name: x.double() for name, x in values.items() if torch.is_tensor(x) and x.is_floating_point()}
    leaves = {name: torch.as_tensor(values[name], dtype=F64).clone().requires_grad_() for name in wanted}
    results = formula(**values | wide | leaves)
    expected = torch.autograd.grad(results, list(leaves.values()), [weight.double() for weight in weights.values()])
    for mode in modes:
        grads = gradient.backward(placed | found, {name: dy.to(device) for name, dy in weights.items()}, **mode)
        for name, right in zip(wanted, expected):
            yield f"{name} {mode}", torch.as_tensor(grads.get(name, 0 * right)).cpu(), torch.atleast_1d(right)


def file_of(name):
    stem = name.partition("-")[0].partition(".")[0]
    return stem if (EXAMPLES / f"{stem}.tile").exists() else f"applications/{stem}"


@devices
@pytest.mark.parametrize("name", TABLE)
def test_an_example(name, device):
    dtype, shapes, roundings, tiles, others, formula = TABLE[name]
    torch.manual_seed(0)
    n = 1 if device == "cpu" else 5
    values = {key: x(n) if callable(x) else x for key, x in others.items()}
    for key, shape in eval(f"dict({shapes})", {"n": n, "F32": F32}).items():
        values[key] = torch.randn(shape[:-1]) if shape[-1] is F32 else torch.randn(shape).to(dtype)
    kernel = tw.compile(example(file_of(name)))[name.partition("-")[0].rpartition(".")[2]]
    if device == "cuda":
        tiles, modes = {}, [{}, {"deterministic": True}]
    else:
        modes = [{"simulated": True}, *[{}, {"deterministic": True, "simulated": True}] * in_sample(name, 8)]
    for what, found, right in gradients_of(kernel, values, formula, device, tiles, modes):
        assert found.shape == right.shape, what
        # The gradient of a scalar, or of one for each head, is a long sum whose terms cancel.
        allowed = roundings * ROUNDING[dtype] * (8 if right.numel() <= 4 else 1)
        assert (found - right).norm() / right.norm() <= allowed, what


def test_the_table_has_every_application_with_a_float_argument():
    files = {f"applications/{path.stem}" for path in (EXAMPLES / "applications").glob("*.tile")}
    assert files - {file_of(name) for name in TABLE} == {"applications/prefix_sum"}


KINKS = {
    "maximum(a, b)": torch.maximum,
    "minimum(a, b)": torch.minimum,
    "max(a, axis=1, keepdims=True) + b": lambda a, b: a.amax(1, True) + b,
    "min(a, axis=0, keepdims=True) + max(b)": lambda a, b: a.amin(0, True).expand(8, 8) + b.amax(),
    "abs(a) + sign(b)": lambda a, b: a.abs() + b.sign(),
    "clamp(a, -1, 1) + b": lambda a, b: a.clamp(-1, 1) + b,
    "clamp(a, b, 2)": lambda a, b: a.clamp(b, torch.tensor(2.0)),
    "relu(a) + b": lambda a, b: F.relu(a) + b,
    "leaky_relu(a) + b": lambda a, b: F.leaky_relu(a) + b,
    "softplus(a) + b": lambda a, b: F.softplus(a) + b,
    "silu(a) + gelu(b)": lambda a, b: F.silu(a) + F.gelu(b),
    "gelu_tanh(a * 100) + b": lambda a, b: F.gelu(a * 100, approximate="tanh") + b,
    "sigmoid(a * 100) + silu(b * 100)": lambda a, b: (a * 100).sigmoid() + F.silu(b * 100),
    "tanh(a * 100) + softplus(b * 100)": lambda a, b: (a * 100).tanh() + F.softplus(b * 100),
    "pow(a * a, b + 3) + pow(abs(b), 0.0)": lambda a, b: (a * a) ** (b + 3) + b.abs() ** 0.0,
    "pow(a + 2, b * b)": lambda a, b: (a + 2) ** (b * b),
    "a**2 + b**3.0": lambda a, b: a**2 + b**3,
    "prod(a, axis=1, keepdims=True) + cumprod(b, axis=1)": lambda a, b: a.prod(1, True) + b.cumprod(1),
    "sort(a) + sort(b, descending=True)": lambda a, b: (
        a.sort(stable=True).values + b.sort(stable=True, descending=True).values
    ),
}
KINKED = """
from std import gelu, gelu_tanh, leaky_relu, relu, silu, softplus
kernel kinked(x: &f32[8, 8], z: &f32[8, 8]) -> (y: f32[8, 8]):
    a, b = load(x), load(z)
    store(y, {})
"""


@devices
@pytest.mark.parametrize("formula", KINKS)
def test_ties_and_kinks(formula, device):
    """The inputs have each pair of the whole numbers from -2 to 2."""
    torch.manual_seed(0)
    x, z = torch.tensor([*product(range(-2, 3), repeat=2)], dtype=F32)[torch.randperm(64) % 25].T.reshape(2, 8, 8)
    kernel, mode = tw.compile(KINKED.format(formula)).kinked, {"simulated": device == "cpu"}
    for what, found, right in gradients_of(
        kernel, {"x": x, "z": z}, lambda x, z: KINKS[formula](x, z), device, (), [mode]
    ):
        torch.testing.assert_close(found.double(), right, rtol=1e-5, atol=1e-5, msg=lambda text, what=what: what + text)
