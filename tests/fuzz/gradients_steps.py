"""The statements of a random differentiable kernel. Each step gives `v`, an `f64[BM, BN]`, a new value.

In a formula, `{u}` is an earlier tile. In a view, `<M, N>` is an argument of that shape, `<.M, N>` one that also has
the kernel's batch axis, and `<>` the one named last. Formulas stay inside their domains and keep values near 1.
"""

FUNCTIONS = """\
from std import OnlineSoftmax, gelu, gelu_tanh, leaky_relu, log_softmax, relu, silu, softmax, softplus

fn log_add(a, b):
    return log(exp(a) + exp(b))

fn greater(a, b):
    return maximum(a, b)

fn either(a, b):
    return a + b - a * b

fn compose(a1, b1, a2, b2):
    return a1 * a2, a2 * b1 + b2

fn weighted(w1, m1, w2, m2):
    return w1 + w2, (w1 * m1 + w2 * m2) / (w1 + w2)

fn best(k1, p1, k2, p2):
    return maximum(k1, k2), where(k1 > k2, p1, where(k2 > k1, p2, maximum(p1, p2)))
"""

ELEMENTWISE = """
v + {u}; {u} - v; v * tanh({u}); -v; v / (1.5 + {u} * {u}); div_exact({u}, 2 + sin(v)); div_approx(v, 2 + cos({u}))
fma(v, sin({u}), v); abs(v - 0.13); maximum(v, {u} * 0.9); minimum(0.31, v) + v; clamp(v, -0.7, 0.4 + abs({u})) + v
sqrt(1 + v * v); rsqrt(0.5 + v * v); exp(sin(v)); exp2(cos(v)); expm1(tanh(v)); log(1.2 + sin(v)); log2(0.7 + v * v)
log1p(v * v); sin(v); cos(v); tanh(v); tanh_approx(v); erf(v * 0.5); sigmoid(v); pow(1.5 + sin(v), cos({u}))
sin(v) ** 3; pow(1.7, sin(v)); (2 + cos(v)) ** -1.5; fmod(v + 0.11, 1.3 + sin({u}) * 0.2); v * sign({u} - 0.17)
v - floor(v + 0.23); v + ceil({u} + 0.23) * 0.1; v * cos(round({u} + 0.13)) + trunc(v + 0.21) * 0.1
v + ({u} + 0.19).to(i32).to(f64) * 0.1; v * ({u} > 0.21).to(f64) + {u}; where(v > 0.17, {u}, v * 0.5)
where({mask}, v, 0.3); where(isfinite(v), v, {u}); relu(v + 0.07) + {u}; leaky_relu(v + 0.07, 0.3); silu(v); gelu(v)
gelu_tanh(v); softplus(v + 0.07); v * {s}; v + sin({s} * {u}); v / (1 + {s} * {s}); v * (col + 1).to(f64) / N
"""

CASTS = "v.to(LOW).to(f64); (v.to(LOW) * sin({u}).to(LOW)).to(f64); v + sum({u}.to(LOW), axis={axis}, keepdims=True)"

ALONG_AXES = """
{u} + sum(v, axis={axes}, keepdims=True) * 0.2; v - max(v * 0.9, axis={axes}, keepdims=True)
v * cos(min({u}, axis={axes}, keepdims=True)); v - mean(v * {u}, axis={axes}, keepdims=True); v + sin(sum(v))
{u} * prod(1 + 0.3 * sin(v), axis={axes}, keepdims=True); v + prod(where({mask}, sin(v), 0), axis={axis}, keepdims=True)
v + max({u}, axis=1)[:, None]; v / sum(1 + v * v, axis=0)[None, :]; softmax(v, axis={axis}); log_softmax(v, axis={axis})
v * rsqrt(mean(v * v, axis=1, keepdims=True) + 0.1); {u} + reduce(sin(v), log_add, axis={axes}, keepdims=True)
{u} - reduce(v, greater, axis={axis}, keepdims=True); v * reduce(0.3 * sin({u}), either, axis={axis}, keepdims=True)
v + reduce((2 + sin({u}), v), weighted, axis={axis}, keepdims=True)[1]
v + sum(reduce(({load}, v), best, axis={axis}, keepdims=True))
cumsum(v, {scan}) * 0.5; cumprod(1 + 0.4 * sin(v), {scan}); v + cumprod(where({mask}, cos(v), 0), {scan})
cumsum(v).reshape(BM, BN) * 0.2; scan(sin(v), log_add, {scan}, identity=0.5); scan(v, greater, {scan}, identity=-1)
scan((sin({u}), v), compose, {scan}, identity=(1, 0))[1]; sum(scan((cos(v), {u}), compose, {scan}, identity=({s}, 0.5)))
scan((2 + sin({u}), v), weighted, {scan}, identity=(1, 0))[1]
"""

MOVES = """
v.T.reshape(BM, BN); v.reshape(2, BM // 2, BN).permute(2, 0, 1).reshape(BM, BN); flip(v, {axes}); swap(v, {axis}, 1)
shift(v, {by}, axis={axis}); shift(v, {by}, axis={axis}, fill={u}); shift(v, {by}, axis=0, fill={u}[1][None, :])
concat(v[BM // 2:BM], {u}[0:BM // 2], axis=0); concat(v, {u}, axis=1)[:, 1 +: BN]; v + {u}[1, 0]; v * cos(v[0][None, :])
concat(v, {u}, axis=0)[{at} +: BM]; v + {u}[{at}][None, :]; {u} + v[:, {at}][:, None]; v * cos(v[{at}, 1])
broadcast_to(v[:, 1:2], BM, BN) + sin(v); sum(join(v, {u}) * join({u}, sin(v)), axis=2) * 0.5
interleave(split(v, axis=1)[1], split({u}, axis=1)[0]); split(join(v, {u}).reshape(2, BM * BN).T)[1].reshape(BM, BN)
gather(v, {places}, axis={axis}) + {u}; gather(v, argsort({load}, axis=0), axis=0)
sort(v, axis={axis}, descending={flag}); sort(({load}, v), axis={axis})[1]
{u} + sum(topk(v, 2, descending={flag}) * v[:, 0:2], axis=1)[:, None] * 0.3
dot(sin(v), dot(cos({u}).T, v)) * 0.1; dot(v, load(<BN, BN>), {u}) * 0.5; dot(load(<BM, BM>).T, v) * 0.5
dot(v.reshape(2, BM // 2, BN), load(<2, BN, BN>)).reshape(BM, BN) * 0.5
"""

ASSIGNMENTS = """
v[1] = {u}[0]; v[{at}] = sin(v[0]); v[:, {at}] += {u}[:, 0]; v[{at} +: 2, :] = {u}[0:2] * 2; v[:, 0:2] = {s}
v[{at}, 1] = sum({u}) * 0.1; v[:, {at} +: 2] = {u}[0:1, 0:2]
"""

OWN_VIEWS = "<.M, N>[{R}, {C}]; <.M, N>[{R}][:, {C}]; <.N, M>.T[{R}, {C}]; <.M, N>[{rows}[:, None], {cols}[None, :]]"

VIEWS = """
<M, N>[{R}, {C}]; <.M, N>[{rows}, {C}]; <.M, N>[{R}, {cols}]; <BM, BN>; <.M, N>[0 +: BM, {C}]; <.M, BN>[{R}, :]
<.M, N>[{r} + {by} +: BM, {C}]; <.M, N>[{R}, {c} + {by} +: BN]; <.M + 2, N>[{r} + 1 +: BM, {C}]
<.M, 2 * N>[{R}, 2 * {cols} + 1]; <.M, 2 * N>[{R}, 2 * {c} +: BN]; <.M, N>[{r} // 2 +: BM, {C}]
<.M, N>[{R}, {cols} // 2]; <.M, N>[{R}, N - 1 - {cols}]; <.M, N>[{rows} % 3, {C}]; <.M, N>[M - BM - {r} +: BM, {C}]
<.M, N>[{r} // BM + arange(BM) * cdiv(M, BM), {C}]; <M * N>[{rows}[:, None] * N + {cols}[None, :]]
<.M + N>[{rows}[:, None] + {cols}[None, :]]; <.M, N>[{r} + {c} +: BM, {C}]; <.M, N>[{r} + {count} +: BM, {C}]
<.M, N>[1:M - 1, :][{R}, {C}]; <.M, N>[:, {c}:{c} + BN - 1][{R}, 0 +: BN]; <.M, N>[{count}:M, -1:N - 1][{R}, {C}]
<.K, N>[{ids}, {C}]; <M, N>[{ids}[:, None], {cols}[None, :]]; <3, M, N>[{count}, {R}, {C}]; <3, M, N>[1, {R}, {C}]
"""

BROADCAST_LOADS = """
load(<N>[{C}])[None, :]; load(<.N>[{C}], other=1)[None, :]; load(<M>[{R}])[:, None]; load(<.M>[{R}])[:, None]
load(<N>[{cols}])[None, :]; load(<.3>[1]); load(<BN>)[None, :]; load(<.M, N>[{r} // BM, {c} // BN])
load(<.M, N>[{r}, {C}])[None, :]; load(<M, M>[{rows}, {rows}])[:, None]; load(<K>[{ids}])[:, None]
load(<N>[{C}], other={s})[None, :]; load(<.N, M>[{C}, {R}]).T
"""

REPEATED_LOADS = """
load(<.M, 2 * N>[{R}, {C}]) * sin(load(<>[{R}, N + {c} +: BN]))
load(<.M, 2 * N>[:, 0:N][{R}, {C}]) * sin(load(<>[:, N:2 * N][{R}, {C}]))
load(<.M, 2 * N>[{R}, 2 * {c} +: BN]) * sin(load(<>[{R}, 2 * {c} + BN +: BN]))
load(<.M, 2 * N>[{R}, 2 * {cols}]) * sin(load(<>[{R}, 2 * {cols} + 1]))
load(<.2, M, N>[0, {R}, {C}]) * sin(load(<>[1, {R}, {C}])); load(<.M, N>[{R}, {C}]) * sin(load(<>[{R}, {C}], {mask}))
load(<.M, N>[{r} - 1 +: BM, {C}]) - sin(load(<>[{R}, {C}])) * load(<>[{R}, {c} + 1 +: BN])
load(<.M, N>[{R}, {c} - 2 +: BN]) * load(<N>[{C}])[None, :] + load(<>[{c} + 1 +: BN])[None, :]
load(<.M, N>[{R}, {C}]) * sin(load(<>[{R}, 2 * {count} - 1], {rows} % 3 != 0))[:, None]
load(<.M, N>[{R}, {C}]) * sin(load(<>[{r} + {by}, 2 * {count}]))
load(<.M, N>[{R}, {C}]) * load(<>[1:M, :][{at}, {C}])[None, :]
load(<.M, M>[{R}, {C}]) * load(<>[{C}, {R}]).T; load(<.M, N>[{R}, {c} +: 2 * BN])[:, 1 +: BN]
"""

CONDITIONS = "row == 0; (row // BM + col // BN) % 2 == 0; {count} > 1; v[0, 0] > 0.11; {s} > 0.9; col + BN < N; M > 6"

POISONS = """
log({p}) * load(<N>[{C}])[None, :]; {s} / {p}; load(<M>[{R}])[:, None] * rsqrt({p}); sqrt({p} * (2 + sin(v)))
v * log({p}); load(<.3>[0]) / {p} * v
"""
"""`{p}` is positive within the result's bounds, and 0 in the padding."""

STORES = """
store(<.M, N>[{R}, {C}], v, {mask}); store(<.N, M>[{C}, {R}], v.T); store(<.M, N>[row + {by} +: BM, {C}], v)
store(<.M, N>[{rows}[:, None], {cols}[None, :]], v); store(<.M, 2 * N>[{R}, 2 * {cols}], v)
store(<.M, N>[{order}, {C}], v); store(<.M, N>[1:M - 1, :][{R}, {C}], v)
store(<.M, N>[{R}, col // BN], sum(v, axis=1)); store(<.M, N>[row // BM, col // BN], max(v))
store(<.M, N>[{R}, {C}], v[0][None, :]); store(<.M, N>[{R}, {C}], v) | store(<>[{R}, {C}], sin({u}), {mask})
store(<.M, N>[{R}, {C}], {u}) | store(<>[{R}, {C}], v); store(<.M, N>[{R}, {C}], v) | store(<>[row + 1, {C}], {s})
store(<.M, N>[{R}, {C}], v) | if {condition}: |     store(<>[{R}, {C}], 0.5)
if {condition}: |     store(<.M, N>[{R}, {C}], v) | else: |     store(<>[{R}, {C}], v * {u})
for again in range({count} + 1): |     store(<.M, N>[{R}, {C}], sin(v + again), {cols}[None, :] >= again)
store(<.M, 2 * N>[:, 0:N][{R}, {C}], v) | store(<>[{R}, N + col +: BN], v * {u})
"""
"""A `|` ends a line. No two blocks write the same element."""

ATOMICS = """
atomic_add(<.M, N>[{R}, {C}], v); atomic_add(<M, N>[row + {by} +: BM, col // 2 +: BN], v, {mask})
atomic_add(<.M>[{R}], sum(v, axis=1)); atomic_add(<1>[0], sum(v * {u})); atomic_add(<M, N>[{ids}, {C}], v)
atomic_add(<N>[{C}], sum(v, axis=0)) | atomic_add(<>[{cols} % 2], v[0])
"""
