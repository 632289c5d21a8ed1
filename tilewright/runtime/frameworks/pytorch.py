"""PyTorch's tensors. This module never imports torch: a caller who has a tensor has done so already."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from math import prod
from typing import Any

import numpy as np

from tilewright.lang.errors import LaunchError
from tilewright.layouts.shapes import Shape
from tilewright.runtime.calls.codegen import inlined
from tilewright.runtime.devices import vendors
from tilewright.runtime.frameworks.arrays import ArrayInfo, DeviceLibrary, unsupported_dtype
from tilewright.semantic.ir.dtypes import DTYPES, DType


class PyTorch(DeviceLibrary):
    frees_in_stream_order = True

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        # torch spells each dtype as NumPy and ml_dtypes do. Older releases lack some.
        self._native = {d: getattr(torch, d.numpy_name) for d in DTYPES.values() if hasattr(torch, d.numpy_name)}
        self.dtypes: dict[Any, DType] = {native: dtype for dtype, native in self._native.items()}

    def memory(self, name: str, array: Any) -> ArrayInfo:
        torch = self._torch
        if array.layout != torch.strided or array.is_nested:
            kind = "nested" if array.is_nested else "sparse"
            raise LaunchError(f"`{name}` is a {kind} tensor, and a kernel takes dense, strided ones")
        if array.device.type not in ("cpu", "cuda"):
            raise LaunchError(f"`{name}` is on the device `{array.device}`, and kernels run on `cuda` or `cpu`")
        if array.is_conj() or array.is_neg():
            kind, fix = ("conjugation", "resolve_conj") if array.is_conj() else ("negation", "resolve_neg")
            raise LaunchError(f"`{name}` has a lazy {kind} that its memory does not show; pass `{name}.{fix}()`")
        if (dtype := self.dtypes.get(array.dtype)) is None:
            raise unsupported_dtype(name, array.dtype)
        if array.requires_grad and torch.is_grad_enabled():
            raise hidden_from_autograd(name)
        try:
            address = array.data_ptr()
        except RuntimeError:
            address = 0
        if not address and array.numel():
            raise LaunchError(f"`{name}` is a tensor with no memory behind it")
        device = array.device.index if array.device.type == "cuda" else None
        if device is not None:  # ROCm's build calls its GPUs `cuda` too.
            vendors.claim(vendors.HIP if torch.version.hip else vendors.CUDA, f"`{name}`")
        return ArrayInfo.of(dtype, tuple(array.shape), tuple(array.stride()), address, device)

    def fingerprint(self, array: Any, addresses: list[int]) -> Hashable:
        addresses.append(address := array.data_ptr())
        if array.is_neg() or (array.requires_grad and self._torch.is_grad_enabled()):
            return NotImplemented  # No launch is cached under this key, since `memory` rejects the tensor.
        alignment = address & 15 if address else None
        return array.dtype, array.shape, array.stride(), array.device, alignment, addresses.index(address)

    def matcher(self, array: Any, narrow: bool) -> Callable[[Any], bool]:
        tensor, grad_enabled = self._torch.Tensor, self._torch.is_grad_enabled
        if narrow and self.can_guard(array):
            guard = self.guard(array)
            return (lambda x: guard(x) and not grad_enabled()) if array.requires_grad else guard
        dtype, shape, strides, device = array.dtype, array.shape, array.stride(), array.device
        return lambda x: (
            isinstance(x, tensor)
            and not self.needs_op(x)  # First, since comparing a symbolic size would make it static.
            and x.shape == shape
            and x.dtype is dtype
            and x.stride() == strides
            and x.device == device
            and not (x.is_neg() or (x.requires_grad and grad_enabled()))
        )

    def needs_op(self, array: Any) -> bool:
        """Whether PyTorch must see what is done to the tensor: it has no memory of its own, or a mode is watching."""
        native = self._torch._C
        return bool(
            array.is_meta
            or not self._is_unwatched()
            or native._are_functorch_transforms_active()
            or native._get_tracing_state()
            or native._functorch.is_legacy_batchedtensor(array)
            or native._functorch.is_functorch_wrapped_tensor(array)  # What `vjp` saves outlives its transform.
            or array._is_zerotensor()
            or type(array).__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__
        )

    def state_matcher(self) -> Callable[[], bool]:
        return self._is_unwatched

    @cached_property
    def _is_unwatched(self) -> Callable[[], bool]:
        modes, forward_ad = self._torch._C._len_torch_dispatch_stack, self._torch.autograd.forward_ad
        return inlined((), "not {modes}() and {forward_ad}._current_level < 0", modes=modes, forward_ad=forward_ad)

    def can_guard(self, array: Any) -> bool:
        is_plain = type(array) in (self._torch.Tensor, self._torch.nn.Parameter)
        return is_plain and array.layout is self._torch.strided and not array.is_nested and self._guards_work

    def guard(self, array: Any) -> Callable[[Any], bool]:
        """`torch.compile`'s own check of class, dtype, device, `requires_grad`, shape, strides and dispatch keys.

        The keys include this thread's, so it also tells whether autocast or a transform is on. It would abort the
        process for a tensor with no shape, such as a nested one, so the shape is read first and raises `RuntimeError`.
        """
        sizes = {"dynamic_dims_sizes": [list(array.shape)], "dynamic_dims_strides": [list(array.stride())]}
        check = self._torch._C._dynamo.guards.TensorGuards(array, **sizes).check
        return inlined(
            ["x"], "type({x}) is {kind} and {x}.shape is not None and {check}({x})", kind=type(array), check=check
        )

    @cached_property
    def _guards_work(self) -> bool:
        """Whether PyTorch's private tensor guards exist, and detect every difference that a launch depends on."""
        try:
            with self._torch.inference_mode(False), self._torch.enable_grad():
                x = self._torch.empty(4, 4, dtype=self._torch.float32, device="cpu")
                others = [None, x[:2], x[0], x.T, x.view(self._torch.int32), x.to("meta"), x._neg_view()]
                others.append(x.detach().requires_grad_())
                guard = self.guard(x)
                return guard(x.clone()) is True and not any(map(guard, others))
        except (AttributeError, TypeError, RuntimeError):
            return False

    def view(self, data: Any, memory: ArrayInfo) -> Any:
        offset = (memory.address - data.data_ptr()) // memory.dtype.bytes
        return data.view(self._native[memory.dtype]).as_strided(memory.shape, memory.strides, offset)

    def address_getter(self) -> Callable[[Any], int]:
        return self._torch.Tensor.data_ptr

    def stream_getter(self) -> Callable[[int], int]:
        # The public call builds a `Stream` object, which costs as much as the launch.
        raw = getattr(self._torch._C, "_cuda_getCurrentRawStream", None)
        return raw or (lambda device: self._torch.cuda.current_stream(device).cuda_stream)

    def allocator(self, dtype: DType, shape: Shape, device: int | None) -> Callable[[], Any]:
        place = self._torch.device("cpu") if device is None else self._torch.device("cuda", device)
        # `empty_strided` parses its arguments faster than `empty`.
        strides = tuple(prod(extent or 1 for extent in shape[axis + 1 :]) for axis in range(len(shape)))
        if device is not None and self._empty_on_only_gpu:
            return partial(self._empty_on_only_gpu, (*map(int, shape),), (*map(int, strides),), self._native[dtype])
        return partial(self._torch.empty_strided, shape, strides, dtype=self._native[dtype], device=place)

    @cached_property
    def _empty_on_only_gpu(self) -> Callable[..., Any] | None:
        """What Inductor's code calls. It takes half the time, and allocates on the current device."""
        guards = getattr(getattr(self._torch._C, "_dynamo", None), "guards", None)
        return getattr(guards, "_empty_strided_cuda", None) if self._torch.cuda.device_count() == 1 else None

    def fill(self, array: Any, value: np.ndarray) -> None:
        self._bits(array).fill_(value.view(f"i{value.itemsize}").item())

    def to_numpy(self, array: Any) -> np.ndarray:
        return self._bits(array).cpu().numpy().view(self.dtypes[array.dtype].numpy)

    def assign(self, array: Any, values: np.ndarray) -> None:
        self._bits(array).copy_(self._torch.from_numpy(values.view(f"i{values.itemsize}")))

    def write_marker(self) -> Callable[[Sequence[Any]], None]:
        return self._bump_versions

    @cached_property
    def _bump_versions(self) -> Callable[[Sequence[Any]], None]:
        """A function that bumps version counters, by which autograd detects that a saved tensor was overwritten."""
        try:
            # The public call is a wrapper that takes twice as long. Both skip inference tensors.
            (bump := self._torch._C._increment_version)(())
            return bump
        except (AttributeError, TypeError):  # Older releases take one tensor, which must have a counter.
            return self._bump_each

    def _bump_each(self, arrays: Sequence[Any]) -> None:
        for array in arrays:
            if not array.is_inference():
                self._torch.autograd.graph.increment_version(array)

    def _bits(self, array: Any) -> Any:
        """The same memory as signed integers: torch can neither fill every dtype nor hand each to NumPy.

        It has a version counter of its own, so that a call counts as one write however it is made.
        """
        return array.data.view(getattr(self._torch, f"int{8 * array.element_size()}"))


def hidden_from_autograd(name: str) -> LaunchError:
    return LaunchError(
        f"`{name}` has `requires_grad`, and autograd records only a plain call of a kernel; pass `{name}.detach()`, "
        "or do this under `torch.no_grad()`"
    )
