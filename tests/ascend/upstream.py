"""Runs the MLIR that is emitted for Ascend on the CPU, lowered by upstream's passes alone.

It is a launcher as the docs describe one: it learns the arguments from the text. Fresh buffers are poisoned, and each
row of a tensor lies between guards, so padding that is missing, or an access past an edge, shows in the result.
"""

import ctypes
import re
from itertools import count, product

import numpy as np
from backends import _tensors, kernel_of, plan_of
from mlir import ir
from mlir.dialects import arith, linalg, llvm
from mlir.passmanager import PassManager
from native_code import unoptimized

from tilewright.lowering.backends.cpu import machine_code
from tilewright.simulator import NUM_SMS

TARGET = "ascend910b"
_TO_BUFFERS = (
    "convert-elementwise-to-linalg,empty-tensor-to-alloc-tensor,one-shot-bufferize{allow-return-allocs-from-loops},"
    "buffer-deallocation-pipeline,convert-bufferization-to-memref"
)
_TO_LOOPS = "convert-linalg-to-loops,expand-strided-metadata,lower-affine"
_TO_LLVM = (
    "arith-expand{include-bf16},convert-scf-to-cf,"
    "convert-math-to-llvm,convert-math-to-libm,finalize-memref-to-llvm,convert-func-to-llvm,convert-arith-to-llvm,"
    "convert-cf-to-llvm,convert-ub-to-llvm,reconcile-unrealized-casts"
)
_C_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "f32": ctypes.c_float}
_GUARD = 3


def build_of(case, arguments):
    copies = {name: np.array(x, order="C") if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    return kernel_of(case.source, case.kernel, TARGET).build(**copies, **case.statics)


def arguments_of(text):
    """The type of each argument, and what it stands for."""
    return re.findall(r"(?m)^ *%arg\d+: (\S+?)(?: \{.*\})?,?  // (.*)$", text)


def with_bools_in_bytes(text):
    """This build of MLIR aborts on a load or a store of `i1`."""
    of_bools, numbers = r"(?=memref<[\dx?]*i1\b)", count()
    text = re.sub(
        rf"(%\w+) = (memref.load .* : {of_bools}.*)", r"%byte\1 = \2\n\1 = arith.trunci %byte\1 : i8 to i1", text
    )
    text = re.sub(
        rf"memref.store (%[\w#]+)(, .* : {of_bools}.*)",
        lambda x: f"%bit{(n := next(numbers))} = arith.extui {x[1]} : i1 to i8\nmemref.store %bit{n}{x[2]}",
        text,
    )
    return re.sub(r"(memref<[\dx?]*)i1\b", r"\1i8", text.replace("%byte%", "%byte"))


def with_exact_extremes(text):
    """`arith-expand` would write them as comparisons, which take -0 for 0."""
    return re.sub(r"arith\.(maximum|minimum)f (.*) : f32", r"llvm.intr.\1(\2) : (f32, f32) -> f32", text)


def compiled(text):
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        module = ir.Module.parse(text)
        module.body.operations[0].attributes["sym_name"] = ir.StringAttr.get("block")  # not a name from libm
        PassManager.parse(f"builtin.module({_TO_BUFFERS})").run(module.operation)
        found = []
        module.operation.walk(lambda op: found.append(op) or ir.WalkResult.ADVANCE)
        for op in found:
            if op.name == "memref.copy":  # Otherwise a strided one calls a library that the wheel lacks.
                with ir.InsertionPoint(op):
                    linalg.copy(op.operands[0], outs=[op.operands[1]])
                op.erase()
            elif op.name == "memref.alloc" and (kind := op.result.type.element_type) != ir.IndexType.get():
                with ir.InsertionPoint.after(op):
                    poison = arith.constant(kind, -1 if isinstance(kind, ir.IntegerType) else float("nan"))
                    linalg.fill(poison, outs=[op.result])
        PassManager.parse(f"builtin.module({_TO_LOOPS})").run(module.operation)
        module = ir.Module.parse(with_exact_extremes(with_bools_in_bytes(str(module))))
        PassManager.parse(f"builtin.module({_TO_LLVM})").run(module.operation)
        code = str(llvm.translate_module_to_llvmir(module.operation))
    # By now a `bf16` is only moved, and x86 may flush its denormals when it moves one.
    code = re.sub(r"\b0xR", "u0x", re.sub(r"\bbfloat\b", "i16", code))
    with unoptimized():
        return machine_code.LoadedObject(machine_code.compile_object(code, machine_code.host()))


def guarded(array):
    """A poisoned array, and a copy of this one in the middle of it."""
    outer = np.empty([n + 2 * _GUARD for n in array.shape or (1,)], array.dtype)
    outer.view(np.uint8)[...] = 0x7F
    inner = outer[(slice(_GUARD, -_GUARD),) * outer.ndim].reshape(array.shape)
    inner[...] = array
    return outer, inner


def on_cpu(case, arguments):
    """A `run` for `Case.check`."""
    plan, text = plan_of(case, arguments), build_of(case, arguments).linalg
    arrays, homes = _tensors(plan, arguments), {}
    for array in arrays.values():
        homes.setdefault(_view_of(array), guarded(array))
    values = {"the vendor's locks": None, "the vendor's workspace": None, "num_sms()": NUM_SMS} | plan.dimensions
    values |= {name: x.item() if x.dtype.kind in "biu" else float(x) for name, x in plan.scalars.items()}
    values |= {f"num_programs({axis})": side for axis, side in enumerate(plan.grid)}
    for name, array in arrays.items():
        outer, inner = homes[_view_of(array)]
        values[name] = outer.ctypes.data + _GUARD * sum(outer.strides)
        values |= {f"stride {d} of {name}": stride // array.itemsize for d, stride in enumerate(outer.strides)}
    passed = []
    for kind, name in arguments_of(text)[:-3]:
        is_memref = kind.startswith("memref")
        pointer = [ctypes.c_void_p(values[name])] * 2 if is_memref else []
        passed += [*pointer, *map(ctypes.c_int64, (0, 0, 1))] if is_memref else [_C_TYPES[kind](values[name])]
    code = compiled(text)
    block = ctypes.CFUNCTYPE(None)(code.address_of("block"))
    for ids in product(*map(range, plan.grid)):
        block(*passed, *map(ctypes.c_int32, ids))
    for name in plan.written.intersection(arrays):
        arrays[name][...] = homes[_view_of(arrays[name])][1]
    for outer, inner in homes.values():
        assert outer.tobytes() == guarded(inner)[0].tobytes(), "the kernel wrote outside a tensor"
    return arrays


def _view_of(array):
    return array.ctypes.data, array.shape, array.strides, array.dtype
