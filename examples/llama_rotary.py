"""`swap(model)` does what `llama.swap` does, and gives the model's attention the kernel of `rotary.tile` too."""

from pathlib import Path

import llama
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import tilewright as tw

kernel = tw.load(Path(__file__).with_name("rotary.tile")).rotary
# The gradient of a rotation is the opposite rotation.
rotary = kernel.torch_op(backward=lambda grad, y, x, cos, sin: (kernel(grad, cos, -sin), None, None))


def tables(m, x, position_ids):
    """The model's cosines and sines repeat along a head. The kernel takes one half, with a row for each position."""
    angles = type(m).forward(m, x, position_ids.expand(-1, x.shape[1]))
    return tuple(table.chunk(2, -1)[0].flatten(0, 1).float() for table in angles)


def rotated(x, cos, sin):
    """Sequences whose positions differ are taken as one long one."""
    return rotary(x.reshape(-1, len(cos), *x.shape[2:]), cos, sin).view(x.shape)


def rotate(q, k, cos, sin, *others, **options):
    """Every Llama in the process calls this. One that was not swapped has tables with three axes."""
    if cos.ndim == 3:
        return apply_rotary_pos_emb(q, k, cos, sin, *others, **options)
    return tuple(rotated(x.transpose(1, 2), cos, sin).transpose(1, 2) for x in (q, k))


def swap(model):
    llama.swap(model)
    modeling_llama.apply_rotary_pos_emb = rotate
    model.model.rotary_emb.forward = tables.__get__(model.model.rotary_emb)
