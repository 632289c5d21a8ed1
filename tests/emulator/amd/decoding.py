"""Decodes a module for one chip. An intrinsic becomes an op of its name, and an access learns its address space."""

import re
from dataclasses import dataclass

import numpy as np

from emulator.amd.chips import CHIPS
from emulator.amd.functions import FUNCTIONS
from emulator.decoding import Decoder, Kernel
from emulator.faults import require

_SPACES = {1: "global", 3: "shared", 4: "constant"}
_ORDERS = (None, "unordered", "monotonic", None, "acquire", "release", "acq_rel", "seq_cst")
_POINTERS = {"llvm.load": 0, "llvm.store": 1, "llvm.atomicrmw": 0, "llvm.cmpxchg": 0, "llvm.getelementptr": 0}
"""Which operand is the pointer."""


@dataclass
class Memory:
    """How an access or a fence treats memory. A fence with no `space` orders all of it."""

    space: str | None
    order: str | None
    scope: str
    size_bytes: int = 0


def decode(module, target):
    chip, (lds, function) = CHIPS[target], module.body.operations
    require("rocdl.kernel" in function.attributes, "illegal", "the function is no kernel")
    kernel = Kernel(module, (1, 1, 1), function.attributes["rocdl.reqd_work_group_size"][0], None)
    kernel.chip, kernel.lanes, kernel.cell_bytes = chip, chip.lanes, 16
    kernel.static_bytes = int(re.search(r"<(\d+) x i8>", str(lds.attributes["global_type"]))[1])
    require(kernel.static_bytes <= chip.lds_bytes, "illegal", f"{target} has no {kernel.static_bytes} bytes of LDS")
    kernel.body = _Decoder(kernel).region(function.regions[0])
    return kernel


def size_of(kind):
    return kind[0] * kind[1].itemsize if isinstance(kind, tuple) else np.dtype(kind).itemsize


class _Decoder(Decoder):
    def prepare(self, op):
        if op.name == "llvm.call_intrinsic" and (name := op.attribute("intrin").value).startswith("llvm.amdgcn."):
            op.name = name.removeprefix("llvm.")
            if op.name in FUNCTIONS:
                op.compute = FUNCTIONS[op.name]
            elif op.name.startswith(("amdgcn.mfma.", "amdgcn.wmma.")):
                op.name, op.detail = op.name[:11], op.name.removeprefix("amdgcn.")
                require(op.detail in self.kernel.chip.products, "illegal", f"the chip has no `{op.detail}`")
        elif op.name in _POINTERS or op.name == "llvm.fence":
            op.detail = self._memory(op)
        elif op.name == "llvm.inline_asm":
            form = op.attribute("asm_string").value, op.attribute("constraints").value
            require(form == ("", "=v,0"), "illegal", "assembly that does more than pass a register on")
            op.name, op.compute = "empty assembly", lambda x: x
        else:
            require(not op.name.startswith("nvvm."), "illegal", f"`{op.name}` on an AMD chip")
            require(op.name != "llvm.call", "illegal", "a call, with no library to link")
            super().prepare(op)

    def _memory(self, op):
        attributes, operands = op.source.attributes, op.source.operands
        orders = [_ORDERS[attributes[x].value] for x in ("ordering", "success_ordering") if x in attributes]
        scope = attributes["syncscope"].value if "syncscope" in attributes else "system"
        found = Memory(None, orders[0] if orders else None, scope)
        if op.name == "llvm.fence":
            if "llvm.mmra" in attributes:
                tags = re.findall(r'"amdgpu-synchronize-as":"(\w+)"', str(attributes["llvm.mmra"]))
                require(tags in (["local"], ["global"]), "unmodelled", f"a fence with the tags {tags}")
                found.space = "shared" if tags == ["local"] else "global"
            return found
        number = re.fullmatch(r"!llvm\.ptr<([134])>", str(operands[_POINTERS[op.name]].type))
        require(number is not None, "unmodelled", "an address that is not global, constant or in LDS")
        found.space = _SPACES[int(number[1])]
        if op.name != "llvm.getelementptr":
            moved = op.source.result if op.name == "llvm.load" else operands[op.name != "llvm.store"]
            found.size_bytes = size_of(self.type_of(moved.type))
            is_natural = "alignment" not in attributes or attributes["alignment"].value == found.size_bytes
            require(is_natural, "unmodelled", "an access that is not aligned to its size")
            if found.space == "shared":
                self.kernel.cell_bytes = min(self.kernel.cell_bytes, found.size_bytes)
        return found
