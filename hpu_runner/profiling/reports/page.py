"""The report as one HTML page, which needs no other file, no script and no network."""

from __future__ import annotations

from importlib.resources import files
from importlib.util import find_spec

from jinja2 import Environment, StrictUndefined

from hpu_runner.errors import ConfigError
from hpu_runner.profiling.reports.steps import Steps
from hpu_runner.profiling.reports.summary import Data
from hpu_runner.profiling.reports.tables import nesting_note, overview, report_tables


def require_matplotlib() -> None:
    if find_spec("matplotlib") is None:
        raise ConfigError("--html draws with matplotlib: pip install matplotlib")


def render_page(steps: Steps, report: Data) -> str:
    from hpu_runner.profiling.reports.charts import draw

    source = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.from_string(source).render(
        report=report,
        overview=overview(report),
        nesting_note=nesting_note(report),
        tables=report_tables(report),
        charts=draw(steps, report),
    )
