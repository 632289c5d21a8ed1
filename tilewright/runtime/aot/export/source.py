"""The C file of an exported kernel: the header's text, `launcher.c`, the machine code, and one function.

The file includes no header of ours, so it compiles wherever it is put and whatever it is called.
"""

from __future__ import annotations

from importlib.resources import files
from typing import assert_never

from tilewright.lang.errors import Error
from tilewright.lowering.abi import LOG_BYTES, Site, SiteKind, Slot, SlotKind, TensorMap
from tilewright.runtime.aot.export.c_syntax import byte_array, string
from tilewright.runtime.aot.export.expressions import Statements
from tilewright.runtime.aot.export.header import dimension_sources, header_text, prototype
from tilewright.runtime.aot.export.scratch import ScratchCode
from tilewright.runtime.builds.build import Build
from tilewright.runtime.devices.cuda.driver import OVERLAP_DRIVER_VERSION, map_names
from tilewright.runtime.devices.gpu.device import KEPT_SCRATCH_BYTES
from tilewright.semantic.ir.dtypes import BOOL, I64
from tilewright.semantic.ir.program import Parameter
from tilewright.semantic.ir.size_expressions import NUM_SMS
from tilewright.targets import Target, compatibility


def source_text(build: Build, symbol: str) -> str:
    """Raises `Error` for a kernel that C cannot launch."""
    if build.instance.program.target.is_amd:
        raise Error(f"export to C is only for NVIDIA's GPUs, and the target is {build.target}; a bundle can hold it")
    function, binary = _Function(build), build.binary
    body = "".join(f"    {line}\n" for line in function.body())
    parts = [
        header_text(build, symbol),
        files(__package__).joinpath("launcher.c").read_text(encoding="ascii"),
        byte_array("tw_cubin", binary.code) + "\n",
        byte_array("tw_ptx", binary.assembly.encode() + b"\0") + "\n",
        function.tables(),
        f"const char *{symbol}_error(void) {{ return tw_message; }}\n",
        f"{prototype(build.instance.program, symbol)} {{\n{body}}}\n",
    ]
    return "\n".join(parts)


def _capabilities(target: Target) -> list[int]:
    """The oldest and the newest GPU that run the target, and one between them that does not, as in `tw_build`."""
    excluded = compatibility.OUTSIDE_ITS_FAMILY if compatibility.is_family(target) else (0, 0)
    versions = target.capability, compatibility.newest_capability(target), excluded
    return [100 * major + minor for major, minor in versions]


class _Function:
    def __init__(self, build: Build) -> None:
        self._program, self._interface = build.instance.program, build.binary.interface
        self._specialization = build.specialization
        assert build.specialization.coarsened is None, "only builds that were made with no tensors are exported"
        if site := next((site for site in self._interface.sites if site.kind is SiteKind.PRINT), None):
            raise Error(f"a launcher in C cannot show what a kernel prints; remove `print` at {site.file}:{site.line}")
        self._tensors = [x for x in self._program.parameters if not x.value.is_scalar]
        self._index = {x.name: at for at, x in enumerate(self._tensors)}
        self._names = {x.name: (f"arg_{x.name}", x.value.dtype) for x in self._program.parameters if x.value.is_scalar}
        self._names |= {name: (f"dim_{name}", I64) for name in self._program.dimensions}
        self._names[NUM_SMS] = "tw_here->num_sms", I64
        self._code = Statements(self._names)
        self._passed = [x for x in self._tensors if not x.is_scratch]
        self._scratch = ScratchCode(self._program, self._index, self._code) if self._program.scratch else None

    def tables(self) -> str:
        program, interface, specialization = self._program, self._interface, self._specialization
        target = program.target
        fields = [string(interface.symbol), string(target.name), "tw_cubin", "tw_ptx", *_capabilities(target)]
        fields += [interface.threads, interface.shared_bytes, _braces(*program.cluster)]
        fields += [program.resident, interface.blocks_per_sm, specialization.small, specialization.folded]
        fields += [
            sum(1 << axis for axis in specialization.pairable),
            "2 * TW_SPARE_BYTES" if interface.tensor_maps else 0,
        ]
        fields += [LOG_BYTES if interface.sites else 0, OVERLAP_DRIVER_VERSION * interface.overlaps]
        fields += [KEPT_SCRATCH_BYTES if self._scratch else 0]
        tables = {
            "tw_form tw_forms": list(map(self._form, self._tensors)),
            "tw_window tw_windows": list(map(_window, interface.tensor_maps)),
            "char *const tw_sites": [string(_failure(site)) for site in interface.sites],
        }
        text = f"static const tw_build tw_this = {_braces(*fields)};\n"
        for name, rows in tables.items():
            text += f"static const {name}[] = {{\n" + "".join(f"    {row},\n" for row in rows) + "};\n" if rows else ""
        return text

    def _form(self, tensor: Parameter) -> str:
        specialization, kind = self._specialization[tensor.name], tensor.value.type
        unit = -1 if specialization.unit is None else specialization.unit
        alias = self._index.get(specialization.same_as or "", -1)
        known = unit, specialization.aligned_bytes, specialization.extent_bytes, specialization.ascending, alias
        return _braces(string(tensor.name), len(tensor.extents), kind.dtype.bytes, getattr(kind, "mutable", 0), *known)

    def body(self) -> list[str]:
        code = self._code
        code.add("const tw_loaded *tw_here = NULL;", f"tw_view tw_views[{max(1, len(self._tensors))}];")
        code.add(*(f"(void)arg_{x.name};" for x in self._program.parameters if x.value.is_scalar))
        code.add("TW_TRY(tw_load(&tw_this, &tw_here));")
        self._take_arguments()
        self._check_requirements()
        self._check_tensors()
        sides = [code.value(side, I64) for side in self._program.grid]
        code.add(f"int64_t tw_grid[3] = {_braces(*sides)};", "unsigned tw_blocks[3];")
        code.add("TW_TRY(tw_plan_grid(&tw_this, tw_here, tw_grid, tw_blocks));")
        maps = [f"&tw_windows[{at}], {self._view(x.tensor)}" for at, x in enumerate(self._interface.tensor_maps)]
        code.add(*(f"if (tw_blocks[0]) TW_TRY(tw_check_map({each}));" for each in maps))
        for tensor in self._passed:
            if tensor.fill is not None:
                value = code.value(tensor.fill, tensor.value.dtype)
                code.add(f"TW_TRY(tw_fill({self._view(tensor.name)}, &{value}, stream));")
        code.add("if (!tw_blocks[0]) return CUDA_SUCCESS;")
        code.add("CUresult tw_result = CUDA_SUCCESS;")
        if self._scratch:
            self._scratch.provide()
        code.add(*([f"CUtensorMap tw_maps[{len(maps)}] __attribute__((aligned(128)));"] if maps else []))
        steps = [f"tw_encode(&tw_maps[{at}], {each}, tw_here, stream)" for at, each in enumerate(maps)]
        code.add(*(f"if (!tw_result) tw_result = {step};" for step in [*steps, self._launch()]))
        code.add("return tw_release(tw_result, tw_scratch, stream);" if self._scratch else "return tw_result;")
        return code.lines

    def _view(self, name: str) -> str:
        return f"&tw_views[{self._index[name]}]"

    def _take_arguments(self) -> None:
        for at, tensor in enumerate(self._passed):
            name = f"arg_{tensor.name}"
            sizes = f"{name}.shape, {name}.strides" if tensor.extents else "NULL, NULL"
            self._code.add(f"TW_TRY(tw_take(&tw_views[{at}], &tw_forms[{at}], {name}.data, {sizes}));")
        for name, (source, axis) in dimension_sources(self._program).items():
            self._code.add(f"int64_t dim_{name} = arg_{source}.shape[{axis}];")
        for name in self._program.dimensions:
            self._code.add(f"TW_TRY(tw_check_size(&tw_this, {string(f'the dimension `{name}`')}, dim_{name}));")

    def _check_requirements(self) -> None:
        for requirement in self._program.requirements:
            message = f"`{self._program.name}` requires `{' '.join(requirement.span.text.split())}`"
            message += f": {requirement.message}" if requirement.message else ""
            holds = self._code.value(requirement.condition, BOOL)
            self._code.add(f'if (!{holds}) return tw_refuse("%s", {string(message[:400])});')

    def _check_tensors(self) -> None:
        code = self._code
        if self._scratch:
            self._scratch.lay_out()
        for tensor in self._passed:
            for axis, extent in enumerate(tensor.extents):
                code.add(f"TW_TRY(tw_check_extent({self._view(tensor.name)}, {axis}, {code.value(extent, I64)}));")
        code.add(*(f"TW_TRY(tw_check_facts(&tw_this, {self._view(x.name)}));" for x in self._tensors))
        code.add(f"TW_TRY(tw_check_overlaps(tw_views, {len(self._passed)}));" if self._passed else "(void)tw_views;")
        code.add(*(f"TW_TRY(tw_check_dense({self._view(x.name)}));" for x in self._passed if x.fill is not None))

    def _launch(self) -> str:
        """Declares the parameters, and returns the call that launches."""
        code, arguments = self._code, "&tw_this, tw_here, tw_blocks, tw_parameters, stream"
        code.add(*(["CUdeviceptr tw_log = 0;"] if self._interface.sites else []))
        places = [self._slot(slot) for slot in self._interface.slots]
        code.add("void *tw_parameters[] = {", *(f"    {place}," for place in places or ["NULL"]), "};")
        if self._interface.sites:
            return f"tw_launch_logged({arguments}, &tw_log, tw_sites)"
        return f"tw_launch({arguments})"

    def _slot(self, slot: Slot) -> str:
        match slot.kind:
            case SlotKind.POINTER:
                return f"{self._view(slot.name)}.data"
            case SlotKind.STRIDE:
                return f"{self._view(slot.name)}.strides[{slot.index}]"
            case SlotKind.DIMENSION:
                return f"&dim_{slot.name}"
            case SlotKind.SCALAR:
                bits = self._code.variable("uint64_t", "0")
                self._code.add(f"memcpy(&{bits}, &arg_{slot.name}, sizeof arg_{slot.name});")
                return f"&{bits}"
            case SlotKind.NUM_SMS:
                return f"&{self._code.value(NUM_SMS, I64)}"
            case SlotKind.GRID:
                return f"&tw_grid[{slot.index}]"
            case SlotKind.TENSOR_MAP:
                return f"&tw_maps[{slot.index}]"
            case SlotKind.LOG:
                return "&tw_log"
            case _:
                assert_never(slot.kind)


def _braces(*items: object) -> str:
    return "{" + ", ".join(str(int(item) if isinstance(item, bool) else item) for item in items) + "}"


def _window(tensor_map: TensorMap) -> str:
    return _braces(*map_names(tensor_map), _braces(*tensor_map.dimensions), _braces(*tensor_map.box))


def _failure(site: Site) -> str:
    text = " ".join(item for item in site.items if isinstance(item, str))
    what = (
        f"a wait on `{text}` never ended" if site.kind is SiteKind.HANG else f"an assertion failed{text and ': '}{text}"
    )
    return f"at {site.file}:{site.line}, {what}"[:400]
