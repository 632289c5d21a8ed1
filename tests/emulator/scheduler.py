"""Takes turns among tasks, and tells when none of them can ever go on."""

from collections.abc import Callable
from dataclasses import dataclass

from emulator.faults import Fault

_IDLE_ROUNDS = 1000
"""Of polling memory that nobody changes."""
_ROUNDS_BEFORE_ADMITTING = 4
_MOST_TIMEOUTS = 8
_TIMEOUT_NANOSECONDS = 10**9


@dataclass
class Blocked:
    ready: Callable = lambda: True
    what: Callable | None = None
    """Says who waits for what. None for a task that waits for its own parts."""
    polls: bool = False


@dataclass
class Task:
    steps: object
    blocked: Blocked
    finished: bool = False
    result: object = None


class Scheduler:
    def __init__(self, has_timer):
        self._tasks, self._has_timer = [], has_timer
        self.timeouts = 0
        self.ticks = 0
        self.changes = 0
        """Of memory that a task may be polling."""

    @property
    def nanoseconds(self):
        """Time passes only while every task is blocked, and when a warp reads its clock."""
        return self.timeouts * _TIMEOUT_NANOSECONDS + self.ticks

    def start(self, steps):
        self._tasks.append(task := Task(steps, Blocked()))
        return task

    def run(self, admit):
        """`admit()` starts more tasks if there is room and any are left, and says whether it did."""
        idle = 0
        while self._tasks or admit():
            before, moved = self.changes, False
            for task in list(self._tasks):
                if task.blocked.ready():
                    self._step(task)
                    moved = True
            polling = any(task.blocked.polls for task in self._tasks)
            idle = 0 if self.changes != before else idle + polling
            if moved and (idle < _ROUNDS_BEFORE_ADMITTING or not polling):
                continue
            if moved and admit():
                idle = 0
            elif not moved and self._has_timer and self.timeouts < _MOST_TIMEOUTS:
                self.timeouts += 1
            elif not moved or idle > _IDLE_ROUNDS:
                waits = [task.blocked.what() for task in self._tasks if task.blocked.what]
                raise Fault("deadlock", "; ".join(waits[:12]))

    def _step(self, task):
        try:
            task.blocked = next(task.steps)
        except StopIteration as end:
            task.finished, task.result = True, end.value
            self._tasks = [other for other in self._tasks if other is not task]
