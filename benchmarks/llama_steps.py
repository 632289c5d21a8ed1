"""Times a Llama with the library swapped in by `examples/llama.py` beside the stock one. Needs a GPU and transformers.

The model has the sizes of Llama 3.2 1B and random `bf16` weights. A training step is the forward pass, the backward
pass and fused AdamW. A decoding step is one token against a static cache, replayed as a CUDA graph. Each
model has a process of its own, so that all compile at once. A step is timed when its models are ready, while later
ones may still compile: `--only` times it on a quiet host.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "examples")]

import llama  # noqa: E402
import llama_rotary  # noqa: E402
from results import row  # noqa: E402

Step = Callable[[], torch.Tensor]
Prepare = Callable[[torch.nn.Module], Step]
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
KINDS = ("stock", "stock, never masked", "Tilewright", "Tilewright, never masked")
"""While it is compiled, transformers passes attention a mask even if that is only causal. That can be turned off."""
ROTARY = "Tilewright, with the rotary kernel"


class Work(NamedTuple):
    name: str
    make: Callable[..., Step]
    is_compiled: bool
    batch: int
    kinds: tuple[str, ...]


def model_of(kind: str, layers: int) -> torch.nn.Module:
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=layers, vocab_size=128256, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    torch.cuda.empty_cache()
    if kind.startswith("Tilewright"):
        (llama_rotary if kind == ROTARY else llama).swap(model)
    if kind.endswith("never masked"):  # An attention with no mask function of its own is given none.
        name = f"unmasked_{model.config._attn_implementation}"
        transformers.AttentionInterface.register(
            name, transformers.AttentionInterface()[model.config._attn_implementation]
        )
        model.config._attn_implementation = name
    return model


def training_step(model: torch.nn.Module, prepare: Prepare, batch: int, length: int) -> Step:
    tokens = torch.randint(128256, (batch, length), generator=torch.Generator().manual_seed(0)).cuda()
    run = prepare(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> torch.Tensor:
        (loss := run(tokens, labels=tokens, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@torch.no_grad()
def decoding_step(model: torch.nn.Module, prepare: Prepare, batch: int, length: int) -> Step:
    """Each replay writes the same place of the cache, and gives the same logits."""
    tokens = torch.randint(128256, (batch, length), generator=torch.Generator().manual_seed(0)).cuda()
    cache = transformers.StaticCache(model.config, length)
    model.eval()(tokens[:, :-1], past_key_values=cache, logits_to_keep=1)
    run, last = prepare(model), tokens[:, -1:].clone()

    def step() -> torch.Tensor:
        logits = run(last, past_key_values=cache).logits
        torch._foreach_sub_([layer.cumulative_length for layer in cache.layers], 1)
        return logits

    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    vars(replay).update(alive=(model, cache, last))
    return replay


def serve(pipe: Connection, work: Work, kind: str, options: argparse.Namespace) -> None:
    """Compiles, waits to be told to start, sends its first result, and then times a round whenever it is asked to."""

    def wait() -> None:
        pipe.send("compiled")
        pipe.recv()

    def backend(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> object:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        wait()
        return compiled

    torch._functorch.config.force_non_lazy_backward_lowering = True
    if not work.is_compiled:
        wait()
    prepare = partial(torch.compile, fullgraph=True, backend=backend) if work.is_compiled else lambda model: model
    step = work.make(model_of(kind, options.layers), prepare, work.batch, options.length)
    answer: object = step().float().cpu().numpy()
    repeats = 3 if work.make is training_step else 50
    while True:
        torch.cuda.empty_cache()
        pipe.send(answer)
        if not pipe.recv():
            break
        step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
        answer = 1e3 * (time.perf_counter() - start) / repeats
    if options.kernels:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        longest = sorted(profile.key_averages(), key=lambda x: -x.device_time_total)[: options.kernels]
        print(
            f"{work.name}, {kind}:",
            *(f"{x.device_time_total:8.0f} us {x.count:4} {x.key[:60]}" for x in longest),
            sep="\n",
        )


def milliseconds(pipes: Mapping[str, Connection], tolerance: float) -> dict[str, float]:
    """Wall time, as the median of five rounds in which the models take turns. Their first results must agree."""

    def ask(pipe: Connection) -> Any:
        pipe.send(True)
        return pipe.recv()

    first = list(map(ask, pipes.values()))
    for kind, found in zip(pipes, first):
        if not (error := np.linalg.norm(found - first[0]) / np.linalg.norm(first[0])) < tolerance:
            sys.exit(f"{kind} differs from stock by {error:.2g} of its norm")
    rounds = [list(map(ask, pipes.values())) for _ in range(5)]
    return {kind: statistics.median(times) for kind, times in zip(pipes, zip(*rounds))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--batch", type=int, default=4, help="of a training step")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--only", default="", metavar="TEXT", help="that the names of the steps to time contain")
    parser.add_argument("--kernels", type=int, default=0, metavar="COUNT", help="list each step's longest kernels")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A daemon may not start a pool.
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    works = [
        Work("training, eager", training_step, False, options.batch, (*KINDS[::2], ROTARY)),
        *(Work(f"decoding, batch {batch}", decoding_step, False, batch, KINDS[::2]) for batch in (1, 32)),
        Work("training, compiled", training_step, True, options.batch, KINDS),
        Work("decoding, batch 1, compiled", decoding_step, True, 1, KINDS[::2]),
    ]
    pipes: dict[Work, dict[str, Connection]] = {work: {} for work in works if options.only in work.name}
    processes = {}
    for work, kind in [(each, kind) for each in pipes for kind in each.kinds]:
        pipes[work][kind], theirs = context.Pipe()
        processes[work, kind] = context.Process(target=serve, args=(theirs, work, kind, options), daemon=True)
        processes[work, kind].start()
        theirs.close()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    print("\n| Step | Tilewright, ms | Stock, ms | Ratio |\n|---|---:|---:|---:|")
    for work, own in pipes.items():
        for pipe in own.values():
            pipe.recv()
        found = milliseconds(own, 1e-3 if work.make is training_step else 0.05)
        for kind, pipe in own.items():
            pipe.send(False)
            processes[work, kind].join()
        for suffix in (kind.removeprefix("Tilewright") for kind in work.kinds if kind.startswith("Tilewright")):
            ours, stock = found[f"Tilewright{suffix}"], found.get(f"stock{suffix}", found["stock"])
            print(row(work.name + suffix, f"{ours:.2f}", f"{stock:.2f}", f"{stock / ours:.3f}"), flush=True)


if __name__ == "__main__":
    main()
