"""`examples/llama.py` and `llama_rotary.py` on a tiny Llama with random weights, against the stock model."""

import importlib
import os
import pickle
import sys
from functools import wraps

import pytest
from cases import EXAMPLES
from distributed import torchrun
from native_code import unoptimized

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
sys.path.append(str(EXAMPLES))
SWAPS = {name: importlib.import_module(name).swap for name in ("llama", "llama_rotary")}
examples = pytest.mark.parametrize("example", SWAPS)
pytestmark = [
    pytest.mark.filterwarnings("error::tilewright.CompileWarning"),
    pytest.mark.usefixtures("unoptimized_native_code"),
]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def tiny(device):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=100, mlp_bias=True, initializer_range=0.1
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).to(device)


def both(device, example="llama"):
    SWAPS[example](ours := tiny(device))
    return ours, tiny(device)


def batch(device, is_padded=True, seed=0):
    tokens = torch.randint(100, (2, 20), generator=torch.Generator().manual_seed(seed)).to(device)
    mask = torch.ones_like(tokens)
    mask[0, :5] = 0
    labels = tokens.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    return {"input_ids": tokens, "labels": labels} | ({"attention_mask": mask} if is_padded else {})


def loss_and_gradients(model, inputs, lower=None):
    with torch.autocast(inputs["labels"].device.type, lower, enabled=lower is not None):
        loss = model(**inputs, use_cache=False).loss
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


MODES = ["eager", "padded", "shifted", "not causal", "open mask", "autocast", "compiled", "compiled with autocast"]


@devices
@pytest.mark.parametrize(
    ("example", "mode"),
    [("llama", x) for x in MODES]
    + [("llama_rotary", x) for x in ("not causal", "positions", "compiled with autocast")],
)
def test_the_loss_and_the_gradients_match(device, example, mode):
    ours, stock = both(device, example)
    inputs = batch(device, mode not in ("eager", "not causal"))
    inputs |= {
        "shifted": {"shift_labels": inputs["input_ids"], "ignore_index": int(inputs["input_ids"][0, 0])},
        "not causal": {"is_causal": False},
        "open mask": {"attention_mask": torch.ones(2, 1, 20, 20, dtype=torch.bool, device=device)},
        "positions": {"position_ids": torch.arange(20, device=device) * torch.tensor([[1], [3]], device=device)},
        "compiled": {"num_items_in_batch": torch.tensor(77, device=device)},
    }.get(mode, {})
    if "compiled" in mode:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    lower = torch.bfloat16 if "autocast" in mode else None
    exact, found = loss_and_gradients(stock, inputs), loss_and_gradients(ours, inputs, lower)
    for mine, theirs, wanted in zip(found, loss_and_gradients(stock, inputs, lower), exact, strict=True):
        allowed = 2 * (theirs - wanted).norm() + (1e-3 if lower else 2e-5) * wanted.norm()
        assert mine.dtype == wanted.dtype and (mine - wanted).norm() <= allowed


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_rotary_kernel_runs_in_the_swapped_model_alone(is_compiled):
    def rotations(model):
        torch.compiler.reset()
        run = torch.compile(model, fullgraph=True, backend="eager") if is_compiled else model
        run(**inputs)
        with torch.profiler.profile() as profile:
            run(**inputs)
        return sum(x.count for x in profile.key_averages() if x.key == "_Kernel")  # autograd's record of a call

    inputs = batch("cpu") | {"use_cache": False}
    ours, stock = both("cpu", "llama_rotary")
    assert (rotations(ours), rotations(stock)) == (4, 0)


@examples
def test_an_unpickled_model_can_be_swapped_again(example):
    def swapped(model):
        return [name for name, m in model.named_modules() if m.forward.__func__ is not type(m).forward]

    ours = both("cpu", example)[0]
    SWAPS[example](loaded := pickle.loads(pickle.dumps(ours)))
    assert swapped(loaded) == swapped(ours) and len(swapped(ours)) == 20 + 2 * (example == "llama_rotary")


@pytest.mark.parametrize("is_decorator", [False, True])
def test_a_patch_of_the_attentions_class_keeps_its_meaning(monkeypatch, is_decorator):
    def doubled(*arguments, factor=2, **named):
        return factor * plain(*arguments, **named)[0], None

    plain = (kind := type(tiny("cpu").model.layers[0].self_attn)).forward
    monkeypatch.setattr(kind, "forward", wraps(plain)(doubled) if is_decorator else doubled)
    ours, stock = (model(**batch("cpu", is_padded=False)).logits for model in both("cpu", "llama_rotary"))
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=1e-4)


def test_the_rotary_kernel_learns_its_angles():
    from transformers.models.llama import modeling_llama

    def gradient(module):
        both = torch.cat([angles, angles], -1)
        q, k = module.apply_rotary_pos_emb(x, 2 * x, both.cos(), both.sin())
        return torch.autograd.grad((q * k.flip(-1)).sum(), angles)

    x, angles = torch.randn(1, 2, 3, 16), torch.randn(1, 3, 8, requires_grad=True)
    torch.testing.assert_close(gradient(sys.modules["llama_rotary"]), gradient(modeling_llama))


def test_adapters_and_a_layer_that_is_not_causal_keep_their_meaning():
    class Linear(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    ours, stock = tiny("cpu"), tiny("cpu")
    for model in (ours, stock):
        model.lm_head.__class__, model.model.layers[0].self_attn.is_causal = Linear, False
        model.model.norm.forward = torch.tanh
    SWAPS["llama"](ours)
    inputs = batch("cpu", is_padded=False)
    torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, rtol=1e-4, atol=1e-4)


@devices
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("is_padded", [False, True])
@examples
def test_it_generates_the_same_tokens(device, example, cache, is_padded):
    inputs = {name: x for name, x in batch(device, is_padded).items() if name != "labels"}
    options = {"max_new_tokens": 6, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, stock = (model.generate(**inputs, **options, pad_token_id=0) for model in both(device, example))
    assert ours.tolist() == stock.tolist()


def test_two_processes_under_fsdp2_with_checkpointing():
    assert torchrun(2, __file__).count("agrees") == 2


def sharded_steps():
    """Two steps, each rank on a batch of its own, against one stock model that sees both."""
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    mesh, (ours, stock) = torch.distributed.device_mesh.init_device_mesh("cpu", (2,)), both("cpu")
    ours.gradient_checkpointing_enable()
    for part in (*ours.model.layers, ours):
        fully_shard(part, mesh=mesh)
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, stock)]
    for step in range(2):
        batches = [batch("cpu", seed=2 * step + rank) | {"use_cache": False} for rank in range(2)]
        ours(**batches[torch.distributed.get_rank()]).loss.backward()
        (sum(stock(**inputs).loss for inputs in batches) / 2).backward()
        found = [x.grad.full_tensor() for x in ours.parameters()]
        torch.testing.assert_close(found, [x.grad for x in stock.parameters()], rtol=1e-4, atol=1e-5)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print("agrees", flush=True)
    torch.distributed.barrier()
    os._exit(0)  # Gloo's threads may abort a process that exits while a model holds its group.


if __name__ == "__main__":
    with unoptimized():  # so that it finds the kernels of the tests above in the cache
        sharded_steps()
