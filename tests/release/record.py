"""Records what a release offers, in a folder beside this file: `python tests/release/record.py COMMIT`.

It unpacks the commit and runs today's `surface.py` and `stored.py` with that commit's code. It needs no GPU.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
IN_THE_RELEASE = """
import pathlib, sys, tilewright
from release import stored, surface
assert pathlib.Path(tilewright.__file__).is_relative_to(sys.argv[1]), "an installed Tilewright hides the release"
stored.write()
surface.write()
"""


def git(*arguments):
    return subprocess.check_output(["git", *arguments], cwd=HERE.parents[1])


def main(commit):
    name = git("rev-parse", "--short=7", f"{commit}^{{commit}}").decode().strip()
    if (HERE / name).exists():
        sys.exit(f"{HERE / name} exists, and a release's records never change")
    with tempfile.TemporaryDirectory() as tree:
        subprocess.run(["tar", "-x", "-C", tree], input=git("archive", name), check=True)
        shutil.copytree(HERE, Path(tree, "tests", "release"), dirs_exist_ok=True)
        (out := Path(tree, "records")).mkdir()
        # Every path that ends up in a record is relative to `out`.
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([tree, f"{tree}/tests"]),
            "TILEWRIGHT_CACHE": f"{tree}/cache",
            "TILEWRIGHT_TUNING": "tuning",
            "TILEWRIGHT_JOBS": "1",
        }
        subprocess.run([sys.executable, "-c", IN_THE_RELEASE, tree], cwd=out, env=environment, check=True)
        shutil.copytree(out, HERE / name)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 2 else sys.exit(__doc__)
