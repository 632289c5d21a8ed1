"""Trains a small model, whose activation and its gradient are Tilewright kernels, with DistributedDataParallel.

    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py

Each rank takes a GPU if there are enough, and otherwise all run on the CPU.
"""

import argparse
import gc
import os

import torch
import torch.distributed as dist

# DistributedDataParallel imports this module, whose default arguments keep the process group that exists by then. A
# group that is kept cannot be destroyed, and its threads may abort the process at exit. So import it before any does.
import torch.distributed.nn
from torch import nn

import tilewright as tw

KERNELS = tw.compile("""
kernel bias_silu[BLOCK: int = 128](x: &f32[M, N], bias: &f32[N]) -> (y: f32[M, N]):
    launch grid=(M, cdiv(N, BLOCK))
    row, at = program_id(0), program_id(1) * BLOCK
    v = load(x[row, at +: BLOCK]) + load(bias[at +: BLOCK])
    store(y[row, at +: BLOCK], v / (1 + exp(-v)))

kernel bias_silu_backward[BLOCK: int = 128](grad: &f32[M, N], x: &f32[M, N], bias: &f32[N]) -> (
    dx: f32[M, N], dbias: f32[N] = 0
):
    launch grid=(M, cdiv(N, BLOCK))
    row, at = program_id(0), program_id(1) * BLOCK
    v = load(x[row, at +: BLOCK]) + load(bias[at +: BLOCK])
    s = 1 / (1 + exp(-v))
    d = load(grad[row, at +: BLOCK]) * s * (1 + v * (1 - s))
    store(dx[row, at +: BLOCK], d)
    atomic_add(dbias[at +: BLOCK], d)
""")
gradients = KERNELS.bias_silu_backward.torch_op()
bias_silu = KERNELS.bias_silu.torch_op(backward=lambda grad, y, x, bias: gradients(grad, x, bias))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(4, 64, bias=False), nn.Linear(64, 1)
        self.bias = nn.Parameter(torch.zeros(64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.last(bias_silu(self.first(x), self.bias))[:, 0]


def train(device: torch.device, steps: int) -> None:
    torch.manual_seed(dist.get_rank())  # so each rank draws its own data; DDP copies the first rank's weights
    model = nn.parallel.DistributedDataParallel(Model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, steps + 1):
        x = torch.randn(64, 4, device=device)
        loss = (model(x) - (x[:, 0] * x[:, 1] + x[:, 2].abs())).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and (step == 1 or step % 50 == 0):
            print(f"step {step}: loss {loss.item():.4f}")

    biases = [torch.empty(64, device=device) for _ in range(dist.get_world_size())]
    dist.all_gather(biases, model.module.bias.detach())
    if dist.get_rank() == 0:
        print(f"ranks on {device.type}: {len(biases)}, in agreement: {all(b.equal(biases[0]) for b in biases)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--cpu", action="store_true", help="stay on the CPU even where there are GPUs")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    on_gpu = not options.cpu and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    train(device, options.steps)
    gc.collect()  # the model keeps the group too, and a cycle of PyTorch's keeps the model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
