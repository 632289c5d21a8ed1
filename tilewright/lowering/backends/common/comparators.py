"""Comparing the items of a sort, within a thread and across a warp."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.layouts.shapes import powers_below
from tilewright.lowering.backends.common.isa import Isa
from tilewright.lowering.backends.common.scalars import FALSE, TRUE, Int
from tilewright.lowering.backends.common.sort_items import Item, choose
from tilewright.semantic.ir.formulas import Formula

_LAST = 0xFFFFFFFF


def padding(words: int) -> Item:
    """An item that no other comes after."""
    return (Int(_LAST),) * words


def is_padding(item: Item) -> bool:
    return all(word.known == _LAST for word in item)


def less(a: Item, b: Item, isa: Isa) -> Int:
    """It may also hold for equal items, which no caller can tell apart."""
    if is_padding(a) or is_padding(b):
        return TRUE if is_padding(b) else FALSE
    if len(a) == 2:
        return isa.less_64(a, b)
    below = a[0].less(b[0], signed=False)
    return below | a[0].equals(b[0]) & less(a[1:], b[1:], isa) if a[1:] else below


def extreme(a: Item, b: Item, greatest: Int, isa: Isa) -> Item:
    """The greater item, or else the lesser. For single words, ptxas has one instruction that does either."""
    if len(a) == 1:
        below = less(a, b, isa)
        return choose(greatest, choose(below, b, a), choose(below, a, b))
    return choose(less(a, b, isa) ^ greatest, a, b)


def order(items: list[Item] | dict[int, Item], pairs: Iterable[tuple[int, int]], isa: Isa) -> None:
    """For each pair of indices in turn, puts the lesser item at the first."""
    for i, j in pairs:
        a, b = items[i], items[j]
        stay = less(a, b, isa)
        items[i], items[j] = choose(stay, a, b), choose(stay, b, a)


def least_in_warp(item: Item, isa: Isa, lanes: int) -> tuple[Item, Int]:
    """The least of the lanes' items, and whether it is this lane's. Each word breaks the ties of those before it."""
    least, wins = [], TRUE
    for word in item:
        least.append(_least_word(wins.choose(word, Int(_LAST)), isa, lanes))
        wins &= word.equals(least[-1])
    return tuple(least), wins


def _least_word(word: Int, isa: Isa, lanes: int) -> Int:
    if found := isa.reduce_warp(Formula.MINIMUM, word, signed=False):
        return found
    for mask in powers_below(lanes):
        other = Int(isa.shuffle(word.value, Int(mask), butterfly=True))
        word = other.less(word, signed=False).choose(other, word)
    return word
