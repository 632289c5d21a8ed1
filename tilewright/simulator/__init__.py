"""Runs the tile IR on NumPy. This defines the language, and finds races, deadlocks and barrier errors with no GPU."""

from typing import TYPE_CHECKING

from tilewright.lang.interrupts import import_whole

if TYPE_CHECKING:
    from tilewright.simulator.agents import NUM_SMS
    from tilewright.simulator.launch import check_blocks, simulate
    from tilewright.simulator.ops.printing import format_message

__all__ = ["NUM_SMS", "check_blocks", "format_message", "simulate"]
_MODULES = {"NUM_SMS": "agents", "check_blocks": "launch", "format_message": "ops.printing", "simulate": "launch"}


def __getattr__(name: str) -> object:
    """Checking a kernel or running it on a GPU should not wait for the simulator to be imported."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_whole(f"{__name__}.{_MODULES[name]}"), name)
