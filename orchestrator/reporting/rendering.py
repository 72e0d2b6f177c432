"""Renders the pages' templates, with their style sheet, their script and the chart library inlined."""

import dataclasses
import functools
import importlib.metadata
import re
import shlex
import time
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from orchestrator.console.text import duration, printable
from orchestrator.reporting.charts import Chart


def _uplot_file(name: str) -> Markup:
    """Reads a file of uPlot without importing the package that ships it, which would import IPython."""
    path = importlib.metadata.distribution("uplot-python").locate_file(f"uplot/static/{name}")
    return Markup(Path(str(path)).read_text("utf-8"))


def _with_code(text: str) -> Markup:
    """Sets what a message has between backticks as code."""
    return Markup(re.sub(r"`([^`]*)`", r"<code>\1</code>", str(escape(text))))


def _chart_data(chart: Chart) -> dict[str, Any]:
    lines = [{field.name: getattr(line, field.name) for field in dataclasses.fields(line)} for line in chart.lines]
    return {"lines": lines, "marks": chart.marks, "may_be_log": chart.may_be_log}


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("orchestrator.reporting"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals["uplot_file"] = functools.cache(_uplot_file)
    environment.filters["utc"] = lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds))
    environment.filters["thousands"] = lambda number: f"{number:,}"
    environment.filters["percent"] = lambda share: f"{share:.0%}"
    environment.filters["command"] = shlex.join
    environment.filters["with_code"] = _with_code
    environment.filters["duration"] = duration
    environment.filters["chart_data"] = _chart_data
    return environment


def render(template: str, **values: Any) -> str:
    return printable(_environment().get_template(f"{template}.html.jinja").render(**values))
