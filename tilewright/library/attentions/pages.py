"""Checks the contents of a page table that is on the host. Reading one on a GPU would stall every call."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.lang.errors import LaunchError
from tilewright.library.attentions.keywords import PAGING
from tilewright.library.common.operands import Array, Operand


def check_pages(arrays: Mapping[str, Array | None], pool: str) -> None:
    """Expects the shapes to be checked already. `pool` names the array that holds the pages of keys."""
    if arrays["lengths"] is None or (lengths := Operand.of("lengths", arrays["lengths"])).info.device is not None:
        return
    found = {name: Operand.of(name, x).library.to_numpy(x) for name in PAGING if (x := arrays[name]) is not None}
    pages, _, size, _ = Operand.of(pool, arrays[pool]).shape
    for sequence, length in enumerate(found[lengths.name].tolist()):
        if "block_table" in found:
            name, own = "block_table", found["block_table"][sequence]
        else:
            name, own = "page_indices", found["page_indices"][slice(*found["page_starts"][sequence : sequence + 2])]
        needed = max(0, -(-length // size))
        if needed > len(own):
            raise LaunchError(
                f"sequence {sequence} has {length} keys, which take {needed} pages of {size}, and `{name}` gives it "
                f"{len(own)}"
            )
        if outside := [page for page in own[:needed].tolist() if not 0 <= page < pages]:
            raise LaunchError(f"`{name}` gives sequence {sequence} the page {outside[0]}, and `{pool}` has {pages}")
