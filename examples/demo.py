"""Compiles `matmul_hopper.tile` to a cubin, runs it, and checks the result against NumPy.

It runs on the GPU if there is one (with the plain `matmul.tile`, if it is not a Hopper), and else in the simulator.
"""

import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import tilewright as tw
from tilewright.runtime.devices import vendors
from tilewright.runtime.devices.gpu.device_arrays import DeviceArray

M, N, K = 384, 520, 200


def main() -> int:
    gpu = vendors.device(0) if vendors.has_gpu() and vendors.device(0).target else None
    explicit = gpu is None or gpu.chip == (9, 0)
    path = Path(__file__).with_name("matmul_hopper.tile" if explicit else "matmul.tile")
    matmul = tw.load(path, target=None if gpu else "sm_90a").matmul

    start = time.perf_counter()
    build = matmul.build(T="bf16")
    kind, code = ("cubin", build.cubin) if "cubin" in build.stages else ("code object", build.hsaco)
    print(f"Compiled {path.name} for {build.target}: a {kind} of {len(code):,} bytes", end="")
    print(f", in {time.perf_counter() - start:.2f} s")
    print(f"  {build.registers} registers a thread, {build.shared_bytes:,} bytes of shared memory")

    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in [(M, K), (N, K)])
    right = b if explicit else b.T
    c = matmul(DeviceArray.of(a), DeviceArray.of(right)).to_numpy() if gpu else matmul.simulate(a, right)
    print(f"Ran a {M}x{N}x{K} product on {gpu or 'the CPU, in the simulator'}")

    found, wanted = c.astype(np.float64), a.astype(np.float64) @ b.astype(np.float64).T
    with np.printoptions(precision=3, floatmode="fixed"):
        print(f"  Tilewright  c[0, :6] = {found[0, :6]}\n  NumPy       c[0, :6] = {wanted[0, :6]}")
    matches = np.allclose(found, wanted, rtol=2**-7, atol=1e-3)
    verdict = "matches NumPy, to bf16's precision" if matches else "DOES NOT MATCH NumPy"
    print(f"The result {verdict}: the largest error is {np.abs(found - wanted).max():.3g}")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
