"""A bundle as a module. Each of its kernels launches the first entry that matches a call."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from tilewright.lang.errors import LaunchError
from tilewright.runtime.aot.bundles import archive
from tilewright.runtime.aot.bundles.entries import BundleEntry
from tilewright.runtime.builds.cache import digest_of
from tilewright.runtime.calls.arguments import Call, Header
from tilewright.runtime.calls.launchers import Launcher
from tilewright.runtime.calls.plans import planning_names
from tilewright.runtime.devices.gpu.device import Device
from tilewright.runtime.devices.gpu.launch import GpuLaunch
from tilewright.runtime.devices.launching import new_launch
from tilewright.runtime.modules import Module
from tilewright.runtime.settings import unsupported_gpu

_MAX_REASONS = 12


class Bundle(Module):
    __module__ = "tilewright.runtime.bundles.loading"  # The name in pickles, which every release can load.

    def __init__(self, path: str, data: bytes, target: str | None) -> None:
        """Loads the bundle. If `target` is given, only the entries for that target are used."""
        kernels, code = archive.unpack(data, path)
        self.__arguments = path, data, target
        try:
            self._set_kernels(path, {name: BundledKernel(name, x, code, path, target) for name, x in kernels.items()})
        except (KeyError, TypeError, ValueError) as error:
            problem = "has an unknown or missing" if isinstance(error, KeyError) else "is malformed:"
            raise archive.damaged(path, f"its manifest {problem} {error}") from None

    def __reduce__(self) -> tuple[object, ...]:
        return Bundle, self.__arguments


class _StoredHeader(Header):
    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        arguments = fields["arguments"]
        self.name, self._signature = name, fields["signature"]
        self.positional = tuple(x["name"] for x in arguments if x["kind"] != "result")
        self.results = tuple(x["name"] for x in arguments if x["kind"] == "result")
        self.statics, self.dimensions = tuple(fields["statics"]), tuple(fields["dimensions"])
        self.scalars = frozenset(x["name"] for x in arguments if x["kind"] == "scalar")
        self.tensors = frozenset(x["name"] for x in arguments) - self.scalars
        self.written = frozenset(x["name"] for x in arguments if x["written"])
        self.required = tuple(x["name"] for x in arguments if x["required"])
        self._omissible, self.signature_scalars = self.tensors - set(self.required), frozenset()


class BundledKernel(Launcher):
    """A kernel from a bundle. It is called like a kernel from source, with tensors on a GPU."""

    def __init__(
        self, name: str, fields: Mapping[str, Any], code: Mapping[str, bytes], path: str, target: str | None
    ) -> None:
        super().__init__(_StoredHeader(name, fields), digest_of((fields, target)))
        kinds = {x["name"]: x for x in fields["arguments"]}
        self.__doc__, self._path = fields["doc"], path
        self._entries = [BundleEntry(name, x, kinds, code) for x in fields["entries"] if target in (None, x["target"])]
        for entry in self._entries:
            self._free_scalars -= planning_names(entry.program)

    def __getattr__(self, name: str) -> Any:
        if name in ("simulate", "build", "tune", "profile", "torch_op"):
            raise AttributeError(f"a bundle holds only machine code, and `{name}` needs the `.tile` file")
        raise AttributeError(name)

    def _prepare(self, device: Device, call: Call) -> GpuLaunch:
        if device.target is None:
            raise LaunchError(unsupported_gpu(device))
        reasons, advice = list[str](), None
        for entry in self._entries:
            plan = None
            try:
                plan = entry.plan(call, device.num_sms)
                if not device.runs(entry.program.target):
                    raise LaunchError(f"{device} cannot run it")
                specialized = entry.specialized(plan)
                if missing := entry.missing_statics(call, plan):
                    passed = ", ".join(f"{name}={entry.program.statics[name]}" for name in missing)
                    raise LaunchError(f"it serves this call only if that passes {passed}")
                return new_launch(specialized, device, call)
            except LaunchError as error:
                reason = str(error).partition("\n")[0]
                reasons.append(f"entry {entry.number}, {entry.stored.title}: {reason}")
            if plan and not advice and not entry.missing_statics(call, plan):
                config = entry.matching_config(plan, device.target)
                advice = f"add this entry, and build it again: {self._config_json(config, device)}"
        if len(reasons) > _MAX_REASONS:
            reasons[_MAX_REASONS:] = [f"and {len(reasons) - _MAX_REASONS:,} more"]
        advice = advice or self._fallback_advice(call, device)
        lines = [f"no entry of {self._path} serves this call of `{self.header}`", *reasons]
        raise LaunchError("\n  ".join(lines) + f"\nhelp: {advice}")

    def _fallback_advice(self, call: Call, device: Device) -> str:
        """Advice for when no entry has the call's parameters. Without the source, the call may not even be valid."""
        config: dict[str, object] = {}
        for entry in self._entries[:1]:
            config = entry.inferred_config(call)
        config |= {name: x if isinstance(x, int | float) else str(x) for name, x in call.statics.items()}
        config |= {name: {} for name in call.tensors if name not in (*self.header.required, *self.header.results)}
        return f"if the arguments are right, add this entry, and build it again: {self._config_json(config, device)}"

    def _config_json(self, config: dict[str, object], device: Device) -> str:
        return json.dumps({"$kernel": self.name, **config} | ({"$target": device.target.name} if device.target else {}))
