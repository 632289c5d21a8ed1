"""`swap(model)` gives a Hugging Face Llama the library's attention, norms, linears and loss."""

from torch.nn import Linear, functional
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.models.llama.modeling_llama import LlamaRMSNorm as RMSNorm

from tilewright.library import attention, cross_entropy, matmul, rms_norm


def attend(module, q, k, v, mask, scaling, dropout, is_causal=None, **_):
    causal = mask is None and q.shape[2] > 1 and (module.is_causal if is_causal is None else is_causal) and "top_left"
    return attention(q, k, v, causal=causal, mask=mask, scale=scaling, dropout=dropout).transpose(1, 2), None


def loss(logits, labels, num_items_in_batch=None, ignore_index=-100, shift_labels=None, **_):
    targets = functional.pad(labels, (-1, 1), value=ignore_index) if shift_labels is None else shift_labels
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return cross_entropy(logits, targets, ignore_index=ignore_index, reduction="sum") / count


def forward(m, x):
    return matmul(x, m.weight.T, bias=m.bias) if m.weight.ndim == 2 else rms_norm(x, m.weight, eps=m.variance_epsilon)


def swap(model):
    AttentionInterface.register("tilewright", attend)
    AttentionMaskInterface.register("tilewright", AttentionMaskInterface()["sdpa"])
    model.config._attn_implementation, model.loss_function = "tilewright", loss
    for m in (m for m in model.modules() if getattr(m.forward, "__func__", None) in (Linear.forward, RMSNorm.forward)):
        m.forward = forward.__get__(m)
