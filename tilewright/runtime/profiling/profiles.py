"""What `kernel.profile` returns."""

from __future__ import annotations

from html import escape
from typing import Any

import click

from tilewright.runtime.builds.build import Build
from tilewright.runtime.calls.arguments import Call, Header
from tilewright.runtime.calls.plans import Plan
from tilewright.runtime.devices.cuda.driver import CudaDevice
from tilewright.runtime.explain.collect import collect_report
from tilewright.runtime.explain.page import as_page
from tilewright.runtime.profiling.data import as_data
from tilewright.runtime.profiling.findings import Findings
from tilewright.runtime.profiling.page import overlay
from tilewright.runtime.profiling.recorder import record
from tilewright.runtime.profiling.recording import Recording
from tilewright.runtime.profiling.text import as_text
from tilewright.runtime.profiling.trace import as_trace


class Profile:
    """Where the time of one call went. `print` gives the text, and a notebook draws the page."""

    def __init__(self, recording: Recording, build: Build) -> None:
        self._findings, self._build = Findings(recording), build

    def __repr__(self) -> str:
        return click.unstyle(self._styled(120))

    def _styled(self, width: int) -> str:
        return as_text(self._findings, width)

    def json(self) -> dict[str, Any]:
        return as_data(self._findings)

    def trace(self) -> dict[str, Any]:
        """The timeline, which Perfetto opens once it is saved as JSON."""
        return as_trace(self._findings)

    def html(self) -> str:
        """The page of `tile explain`, with a heat column and the timeline."""
        return as_page(collect_report(self._build), overlay(self._findings))

    def _repr_html_(self) -> str:
        """A frame keeps the page's styles and script apart from the notebook's."""
        title, style = escape(self._findings.recording.title), "width:100%;height:860px;border:1px solid #e3e7ee"
        return (
            f'<iframe title="{title}" sandbox="allow-scripts" style="{style}" srcdoc="{escape(self.html())}"></iframe>'
        )


def take_profile(header: Header, device: CudaDevice, call: Call, plan: Plan) -> Profile:
    return Profile(record(header, device, call, plan), plan.build())
