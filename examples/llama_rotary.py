"""`swap(model)` does what `llama.swap` does, and gives the model's attention the kernel of `rotary.tile` too."""

from pathlib import Path
from types import CellType, FunctionType

import llama
from transformers.models.llama.modeling_llama import LlamaAttention

import tilewright as tw

rotary = tw.load(Path(__file__).with_name("rotary.tile")).rotary


def rotated(x, cos, sin):
    """Sequences whose positions differ are taken as one long one."""
    return rotary(x.reshape(-1, cos.shape[0], *x.shape[2:]), cos, sin).view(x.shape)


def apply_rotary_pos_emb(q, k, *tables):
    """The model's cosines and sines repeat along a head. The kernel takes one half, with a row for each position."""
    rows = 1 if tables[0].shape[0] == 1 else q.shape[0]
    cos, sin = (x.chunk(2, -1)[0].expand(rows, q.shape[2], -1).flatten(0, 1).float() for x in tables)
    return tuple(rotated(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))


def with_our_rotary(function):
    """transformers has no hook for it. So this copies a function and its decorators, where that name means ours."""
    names, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(with_our_rotary(inner)) if x.cell_contents is inner else x for x in cells)
    else:
        names = names | {"apply_rotary_pos_emb": apply_rotary_pos_emb}
        del names["__name__"]  # With it, torch.compile would look the name up in the module.
    copy = FunctionType(function.__code__, names, "forward", function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def swap(model):
    llama.swap(model)
    forward = with_our_rotary(LlamaAttention.forward)
    for m in (m for m in model.modules() if getattr(m.forward, "__func__", None) is LlamaAttention.forward):
        m.forward = forward.__get__(m)
