"""`swap(model)` does what `llama.swap` does, and gives the model's attention the kernel of `rotary.tile` too."""

import inspect
from pathlib import Path
from types import FunctionType

import llama
from transformers.models.llama.modeling_llama import LlamaAttention

import tilewright as tw

kernel = tw.load(Path(__file__).with_name("rotary.tile")).rotary
# The gradient of a rotation is the opposite rotation.
rotary = kernel.torch_op(backward=lambda grad, y, x, cos, sin: (kernel(grad, cos, -sin), None, None))


def rotated(x, cos, sin):
    """Sequences whose positions differ are taken as one long one."""
    return rotary(x.reshape(-1, cos.shape[0], *x.shape[2:]), cos, sin).view(x.shape)


def apply_rotary_pos_emb(q, k, *tables):
    """The model's cosines and sines repeat along a head. The kernel takes one half, with a row for each position."""
    if any(x.requires_grad for x in tables):
        raise NotImplementedError("the rotary kernel has no gradient for its angles")
    rows = 1 if tables[0].shape[0] == 1 else q.shape[0]
    cos, sin = (x.chunk(2, -1)[0].expand(rows, q.shape[2], -1).flatten(0, 1).float() for x in tables)
    return tuple(rotated(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))


# transformers has no hook for the rotary embedding. So this is its own `forward`, in which that name means ours. With
# the module's `__name__`, torch.compile would look the name up in the module.
stock = inspect.unwrap(LlamaAttention.forward)
names = {name: x for name, x in stock.__globals__.items() if name != "__name__"}
forward = FunctionType(stock.__code__, names | {"apply_rotary_pos_emb": apply_rotary_pos_emb}, None, stock.__defaults__)


def swap(model):
    llama.swap(model)
    for m in (m for m in model.modules() if type(m) is LlamaAttention and "forward" not in vars(m)):
        m.forward = forward.__get__(m)
