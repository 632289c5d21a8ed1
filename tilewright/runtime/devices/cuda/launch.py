"""What a launch has only on CUDA: tensor maps, and the attribute that lets it overlap the previous kernel."""

from __future__ import annotations

from functools import partial

from tilewright.lang.errors import LaunchError
from tilewright.lowering.abi import Interface, TensorMap
from tilewright.runtime.bounded_cache import MemoCache
from tilewright.runtime.calls.workspaces import Workspace
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.devices.cuda.parameter_block import ParameterBlock, launch_attributes
from tilewright.runtime.devices.cuda.scratch import CudaScratch
from tilewright.runtime.devices.cuda.tensor_maps import geometry
from tilewright.runtime.devices.gpu.launch import DUMMY_BYTES, GpuLaunch

_MAPS_KEPT = 256


class CudaLaunch(GpuLaunch):
    _device: CudaDevice

    def _bind(self, interface: Interface, function: int) -> None:
        plan, device = self.plan, self._device
        self._maps = [(self._tensors.index(found.tensor), self._maps_of(found)) for found in interface.tensor_maps]
        self._attributes = launch_attributes(interface, device)
        self._new_block = partial(ParameterBlock, interface, plan, device, function, self._tensors, self._scalars)

    def _scratch_memory(self, workspace: Workspace) -> CudaScratch:
        return CudaScratch(workspace, self._device)

    def _maps_of(self, tensor_map: TensorMap) -> MemoCache[int, bytes]:
        """A cache of the encoded tensor map, keyed by the tensor's address."""
        memory = self.plan.tensors[tensor_map.tensor]
        device, encode_here = self._device, self._device.map_encoder(tensor_map, geometry(tensor_map, memory))

        def encode(address: int) -> bytes:
            with device.current():
                return encode_here(address)

        if not memory.is_empty:
            return MemoCache(encode, _MAPS_KEPT)
        # An empty tensor maps a dummy buffer. Stores get their own, so they never overwrite the zeros that loads see.
        with device.current():
            dummy = device.reserved("sink" if tensor_map.tensor in self.plan.written else "zeros", DUMMY_BYTES)
        self._dummies.add(dummy)
        return MemoCache(lambda address: encode(dummy), _MAPS_KEPT)

    def _failure(self, status: int) -> LaunchError:
        function = "cuLaunchCooperativeKernel" if self.plan.program.resident else "cuLaunchKernel"
        return self._device.failure(function, self._device.cu.CUresult(status))
