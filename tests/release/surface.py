"""Describes the public surface of whichever Tilewright is imported, as a list of properties for each name.

    "tilewright.load": ["requires path", "0: path", "*: target=None", ...]

A later version is compatible if it still has every name and every property. It may have more of both.
"""

import dataclasses
import enum
import gzip
import inspect
import json
import re
from collections import defaultdict
from functools import cached_property
from importlib import import_module
from pathlib import Path
from unittest import mock

import click
import fake_cuda
import pytest
from click.testing import CliRunner

import tilewright as tw
from tilewright.lang.codes import Code
from tilewright.tools.cli import tile

EXAMPLES = Path(tw.__file__).parents[1] / "examples"
KERNELS = Path(__file__).with_name("reported.tile")

MODULES = {
    "tilewright": ("__version__", "load_ipython_extension"),
    "tilewright.library": (),
    "tilewright.library.attentions": (),
    "tilewright.library.tiling": ("Tiling", "Costs", "Pair"),
    "tilewright.tools.explain": ("explanation", "Explanation"),
    # The first release's tutorials and demo import these.
    "tilewright.runtime.driver": ("device", "has_gpu"),
    "tilewright.runtime.device_arrays": ("DeviceArray",),
    "tilewright.runtime.kernels": ("Kernel",),
}
"""The public names of each module, besides its `__all__`."""

INTERNAL = {
    "Build": {"__init__", "lowered", "binary"},
    "Kernel": {"__init__", "definition", "instance", "launch_at", "launch_directly", "plan", "plan_for", "run_on_host"},
    "Module": {"__init__"},
    "Explanation": {"__init__", "report"},
}
"""Members that no page names, and that take or return the compiler's own objects."""

PROTOCOLS = {"__init__", "__call__", "__getitem__", "__iter__", "__dlpack__", "__cuda_array_interface__", "_repr_svg_"}


def names():
    found = {}
    for path, extra in MODULES.items():
        module = import_module(path)
        listed = getattr(module, "__all__", ())
        found[path] = [f"__all__ has {name}" for name in listed]
        for name in (*listed, *extra):
            found |= described(f"{path}.{name}", getattr(module, name))
    return found


def described(path, value):
    if not inspect.isclass(value):
        return {path: _signature(value) if callable(value) else []}
    if issubclass(value, enum.Enum):
        return {path: [f"{member.name}={member.value!r}" for member in value]}
    bases = [base for base in value.__mro__[1:-1] if base.__module__ == "builtins" or base.__name__ in tw.__all__]
    found = {path: [f"is a {base.__name__}" for base in bases]}
    internal = INTERNAL.get(value.__name__, ())
    if dataclasses.is_dataclass(value):
        found[path] += [f"field {field.name}" for field in dataclasses.fields(value) if field.name not in internal]
    ours = [base for base in value.__mro__ if base.__module__.startswith("tilewright")]
    for name in sorted({name for base in ours for name in vars(base) if name[0] != "_" or name in PROTOCOLS}):
        if name not in internal:
            member = getattr(value, name)
            if inspect.isroutine(member) and not isinstance(member, cached_property):
                found[f"{path}.{name}"] = _signature(member)
            elif name not in getattr(value, "__dataclass_fields__", ()):
                found[path].append(f"attribute {name}")
    return found


def _signature(function):
    """Each parameter as `POSITION: name=default`. `/` marks one that takes no keyword, and `*` one that needs it."""
    found, required = [], []
    for at, parameter in enumerate(x for x in inspect.signature(function).parameters.values() if x.name != "self"):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        match parameter.kind:
            case parameter.VAR_POSITIONAL:
                found.append(f"{at}: *{parameter.name}")
            case parameter.VAR_KEYWORD:
                found += [f"**{parameter.name}", *(f"keyword {name}" for name in _typed_keywords(function, parameter))]
            case kind:
                place = {parameter.KEYWORD_ONLY: "*", parameter.POSITIONAL_ONLY: f"{at}/"}.get(kind, at)
                found.append(f"{place}: {parameter.name}{default}")
                required += [] if default else [parameter.name]
    return [f"requires {', '.join(required) or 'nothing'}", *found]


def _typed_keywords(function, parameter):
    """The names that `**keywords: Unpack[Keywords]` stands for."""
    match = re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation))
    return inspect.unwrap(function).__globals__[match[1]].__annotations__ if match else ()


def commands():
    found = _command("tile", tile)
    # `%%tile` shows its flags only in its help.
    shell = mock.Mock()
    shell.extension_manager.load_extension = lambda name: import_module(name).load_ipython_extension(shell)
    with mock.patch.object(tw.Error, "_render_traceback_", create=True):
        tw.load_ipython_extension(shell)
    magic, kind = shell.register_magic_function.call_args.args
    options = re.findall(r"(?m)^  (-[\w-]+(?:, -[\w-]+)*)", magic.__doc__)
    return found | {f"{kind} magic {magic.__name__}": [flag for flags in options for flag in flags.split(", ")]}


def _command(path, command, parent=None):
    context, found = click.Context(command, parent, **command.context_settings), []
    for at, parameter in enumerate(x for x in command.params if isinstance(x, click.Argument)):
        found += [f"argument {at}", *[f"argument {at} repeats"] * (parameter.nargs == -1)]
    for option in (x for x in command.get_params(context) if isinstance(x, click.Option)):
        flag, default = max(option.opts, key=len), option.to_info_dict()["default"]
        found += [f"{name}{'' if option.is_flag else ' VALUE'}" for name in (*option.opts, *option.secondary_opts)]
        found += [f"{flag} repeats"] * option.multiple
        found += [f"{flag} defaults to {default}"] * (default not in (None, False) or type(default) is int)
        found += [f"{flag} takes {choice}" for choice in getattr(option.type, "choices", ())]
    described = {path: [f"requires {sum(x.required for x in command.params)}", *found]}
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        described |= _command(f"{path} {name}", command.get_command(context, name), context)
    return described


def error_codes():
    return {"codes": [f"{code.value} {code.name}" for code in Code]}


JSON_COMMANDS = [
    ("check", KERNELS, "-k", "in_bounds"),
    ("check", KERNELS, "-k", "conflict"),
    ("check", KERNELS, "-k", "edges"),
    ("bench", KERNELS, "-k", "in_bounds", "--sweep", "N=128,100", "--repeats", "1", "--flops", "N"),
    *(("explain", KERNELS, "-k", name) for name in ("routes", "reductions", "edges")),
    *(("explain", EXAMPLES / f"{name}.tile") for name in ("softmax", "matmul", "matmul_hopper", "matmul_async")),
    ("explain", EXAMPLES / "matmul_blackwell.tile", "--target", "sm_100a"),
]
USER_NAMED = {"parameters", "dimensions", "point", "layouts"}
"""Objects whose keys are names from the kernel."""
ENUMERATED = {"severity", "space", "unit", "title", "op", "route", "operands"}


def json_outputs():
    """The keys of each object, with the values of those that are one of a few words."""
    found = defaultdict(set)

    def walk(path, value, user_named=False):
        if isinstance(value, list):
            for item in value:
                walk(f"{path}[]", item)
        elif isinstance(value, dict) and user_named:
            for item in value.values():
                walk(f"{path}.*", item)
        elif isinstance(value, dict):
            path += f"(kind={value['kind']})" if "kind" in value else ""
            for key, item in value.items():
                found[path].add(key)
                if key in ENUMERATED:
                    found[path] |= {f"{key}={word}" for word in (item if isinstance(item, list) else [item])}
                walk(f"{path}.{key}", item, key in USER_NAMED)

    with pytest.MonkeyPatch.context() as patch:
        fake_cuda.install(patch)
        for line in JSON_COMMANDS:
            done = CliRunner().invoke(tile, [*map(str, line), "--json"], catch_exceptions=False)
            assert done.stdout, (line, done.stderr)
            walk(f"tile {line[0]} --json: ", json.loads(done.stdout))
    return {path: sorted(keys) for path, keys in sorted(found.items())}


PARTS = {"names": names, "commands": commands, "error_codes": error_codes, "json_outputs": json_outputs}


def write():
    """Writes `surface.json.gz` in the current folder, with a line for each name for `zgrep`."""
    parts = []
    for part, describe in PARTS.items():
        lines = [f"  {json.dumps(name)}: {json.dumps(found)}" for name, found in describe().items()]
        parts.append(f' "{part}": {{\n' + ",\n".join(lines) + "\n }")
    Path("surface.json.gz").write_bytes(gzip.compress(("{\n" + ",\n".join(parts) + "\n}\n").encode(), mtime=0))
