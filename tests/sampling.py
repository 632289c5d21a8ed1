"""Where a table of tests is slow, a fixed sample of it runs. `THOROUGH=1 make test` runs all of it.

What the sample leaves out is never generated, or is deselected by the `only_if` mark. It is not skipped.
"""

import os
import zlib

THOROUGH = os.environ.get("THOROUGH", "") not in ("", "0")


def in_sample(name, one_in):
    return THOROUGH or zlib.crc32(name.encode()) % one_in == 0
