"""A record behaves as a frozen dataclass does, so that hashes and cache keys do not depend on the choice."""

from dataclasses import dataclass, field, replace

import pytest

from tilewright.lang.records import identity_record, record


def declared(decorator, count):
    annotations = dict.fromkeys("abc"[:count], int)
    hidden = {"c": field(repr=False)} if count == 3 else {}
    return decorator(type("Point", (), {"__annotations__": annotations, **hidden}))


@pytest.mark.parametrize("count", range(4))
def test_a_record_matches_a_frozen_dataclass(count):
    ours, theirs, values = declared(record, count), declared(dataclass(frozen=True), count), range(count)
    assert (hash(ours(*values)), repr(ours(*values))) == (hash(theirs(*values)), repr(theirs(*values)))
    assert ours(*values) == ours(*values) != declared(record, count)(*values)
    assert all(replace(ours(*values), **{name: 9}) != ours(*values) for name in "abc"[:count])


def test_an_identity_record_equals_only_itself():
    kind = declared(identity_record, 1)
    assert len({point := kind(1), point, kind(1)}) == 2


def test_methods_of_the_class_are_kept():
    @record
    class Name:
        text: str

        def __eq__(self, other):
            return self.text.lower() == other.text.lower()

        def __hash__(self):
            return hash(self.text.lower())

        def __repr__(self):
            return self.text

    assert repr({Name("A"), Name("a")}) == "{A}"
