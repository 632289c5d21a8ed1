"""What each release offered, recorded by running that release, and the tests that today's code still offers it.

A folder named after a release's commit holds its records. `record.py` writes it once, and it never changes afterwards.
"""

from pathlib import Path

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json.gz"))
