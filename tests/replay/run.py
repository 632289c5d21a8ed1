"""Compiles every example, library kernel and test case for every target at two commits, and lists those that differ.

    python tests/replay/run.py main                      # against the working tree
    python tests/replay/run.py OLD NEW --target sm_90a --only 'matmul|attention'

It needs no GPU. It exits with 1 if any code differs, and what it lists is what needs timing again.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:1] = [str(HERE.parent), str(HERE.parents[1])]

from replay.comparison import cost, differing, without_names  # noqa: E402
from tilewright.lowering.backends.nvidia.assembler import toolchain_version  # noqa: E402
from tilewright.runtime.settings import TARGET_NAMES  # noqa: E402

INPUTS = ("tilewright", "examples", "tests")


def fail(message):
    print(message, file=sys.stderr)
    sys.exit(2)


def git(*arguments, **environment):
    done = subprocess.run(["git", *arguments], env=os.environ | environment, capture_output=True)
    if done.returncode:
        fail(f"git {' '.join(arguments)}: {done.stderr.decode().strip()}")
    return done.stdout


def working_tree():
    """A snapshot with the uncommitted files, made through an index of its own so that the real one is left alone."""
    with tempfile.TemporaryDirectory() as folder:
        index = {"GIT_INDEX_FILE": str(Path(folder, "index"))}
        git("add", "--all", "--", *INPUTS, **index)
        return git("write-tree", **index).decode().strip()


def compiled(tree, target, pattern, store):
    """The code of each build by name. It is kept in `store`, so that a commit is compiled once."""
    own = [(HERE / name).read_bytes() for name in ("compile_tree.py", "library_calls.py")]
    inputs = git("rev-parse", *(f"{tree}:{path}" for path in INPUTS))
    key = hashlib.sha256(repr((inputs, own, pattern, toolchain_version())).encode()).hexdigest()[:16]
    if not (path := store / f"{key}-{target}.json").exists():
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-x", "-C", folder], input=git("archive", tree, *INPUTS), check=True)
            environment = {"PYTHONPATH": os.pathsep.join([folder, f"{folder}/tests"]), "PYTHONHASHSEED": "0"}
            command = [sys.executable, HERE / "compile_tree.py", target, "codes.json", pattern]
            if subprocess.run(command, cwd=folder, env=os.environ | environment).returncode:
                fail(f"the compiler of {tree} crashed for {target}")
            path.with_suffix(".part").write_bytes(Path(folder, "codes.json").read_bytes())
        path.with_suffix(".part").replace(path)
    return json.loads(path.read_bytes())


def report(target, old, new, keep):
    """Returns the number of builds that differ."""
    names = differing(old, new)
    refused = sum(code.startswith("refused") for code in new.values())
    print(f"{target}: {len(names)} of {len(old | new)} differ; the target refuses {refused}", flush=True)
    for name in names:
        print(f"  {name}\n    old: {cost(old.get(name))}\n    new: {cost(new.get(name))}", flush=True)
        for side, codes in {"old": old, "new": new}.items() if keep else ():
            (folder := keep / side / target).mkdir(parents=True, exist_ok=True)
            (folder / name.replace("/", " ")).write_text(without_names(codes.get(name, "")) + "\n", encoding="utf-8")
    return len(names)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="a commit; by default the working tree")
    parser.add_argument("--target", action="append", choices=TARGET_NAMES, help="by default all")
    parser.add_argument("--only", default="", metavar="REGEX", help="names begin with example, case or library")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="write the differing code to old/ and new/ in it")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only is not a regular expression: {error}")
    keep = options.keep and options.keep.resolve()
    os.chdir(git("rev-parse", "--show-toplevel").decode().strip())
    (store := Path("build/replay").resolve()).mkdir(parents=True, exist_ok=True)

    commits = options.old, options.new or working_tree()
    trees = [git("rev-parse", "--verify", f"{commit}^{{tree}}").decode().strip() for commit in commits]
    targets = list(dict.fromkeys(options.target or TARGET_NAMES))
    total = changed = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        jobs = {(x, y): pool.submit(compiled, y, x, options.only, store) for x in targets for y in dict.fromkeys(trees)}
        for target in targets:
            old, new = (jobs[target, tree].result() for tree in trees)
            changed, total = changed + report(target, old, new, keep), total + len(old | new)
    if not total:
        fail(f"no name matches {options.only!r}; names are like `example add.add`, `case NAME` and `library NAME`")
    return int(changed > 0)


if __name__ == "__main__":
    sys.exit(main())
