"""Chooses the classes that launch on a device."""

from __future__ import annotations

from collections.abc import Set

from tilewright.runtime.calls.arguments import Call
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.calls.workspaces import Workspace
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.devices.cuda.launch import CudaLaunch
from tilewright.runtime.devices.cuda.scratch import CudaScratch
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.devices.gpu.launch import GpuLaunch
from tilewright.runtime.devices.gpu.scratch import ScratchMemory
from tilewright.runtime.devices.vendors import hip


def new_launch(plan: Plan, device: Device, call: Call, private: Set[str] = frozenset()) -> GpuLaunch:
    return (CudaLaunch if isinstance(device, CudaDevice) else hip("launch").HipLaunch)(plan, device, call, private)


def scratch_memory(workspace: Workspace, device: Device) -> ScratchMemory:
    if isinstance(device, CudaDevice):
        return CudaScratch(workspace, device)
    return hip("scratch").HipScratch(workspace, device)
