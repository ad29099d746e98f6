"""Draws a device's live bytes over time as a stacked chart, with a band for each of the largest allocating lines."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from xml.sax.saxutils import escape

from .._common.files import write_atomically
from ._format import group, totals
from ._sizes import format_exact, format_size
from ._usage import Allocation, DeviceUsage

_COLOURS = ("#4477aa", "#ee6677", "#228833", "#ccbb44", "#66ccee", "#aa3377", "#ee7733", "#332288")
_OTHER = "#bbbbbb"
_X_LABEL = "allocations and frees, in order"

_WIDTH, _LEFT, _RIGHT = 960, 90, 20
_TOP, _PLOT_HEIGHT, _AXIS_HEIGHT, _ROW = 40, 280, 46, 18
_COLUMNS = _WIDTH - _LEFT - _RIGHT


@dataclass(frozen=True)
class _Band:
    label: str
    colour: str
    sizes: list[int]  # the band's bytes in each column


@dataclass(frozen=True)
class _Chart:
    title: str
    edges: list[int]  # column i covers `DeviceUsage.levels[edges[i] : edges[i + 1]]`
    bands: list[_Band]
    peak_at: int
    ticks: list[int]


def save_timeline(usages: Sequence[DeviceUsage], path: str | os.PathLike[str]) -> None:
    """Write a chart for each of ``usages`` to ``path``, in the image format given by the file's suffix."""
    charts = [_chart(usage) for usage in usages]
    path = Path(path)
    if not path.suffix:
        raise ValueError(f"{path} needs a suffix that names the format, such as .svg or .png.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".svg":
        write_atomically(path, _svg(charts))
    else:
        _save_with_matplotlib(charts, path)


def _chart(usage: DeviceUsage) -> _Chart:
    count, peak = len(usage.levels), usage.peak
    edges = [*range(0, count, -(-count // _COLUMNS)), count]
    # If one pixel column covers several events, show the one with the most live bytes, so that no spike is lost.
    moments = [max(range(a, b), key=usage.levels.__getitem__) for a, b in pairwise(edges)]

    def sizes(allocations: Sequence[Allocation]) -> list[int]:
        changes = [0] * (count + 1)
        for allocation in allocations:
            changes[allocation.start] += allocation.size
            changes[allocation.end or count] -= allocation.size
        levels = list(accumulate(changes))
        return [levels[moment] for moment in moments]

    groups, at_peak = group(usage.allocations), totals(usage.alive_at_peak)
    ranked = sorted(groups, key=lambda origin: -max(at_peak[origin], *(a.size for a in groups[origin])))
    named = sorted(ranked[: len(_COLOURS)], key=lambda origin: groups[origin][0].start)
    bands = [
        _Band(f"{origin.label()} ({format_size(at_peak[origin])} at the peak)", colour, sizes(groups[origin]))
        for origin, colour in zip(named, _COLOURS, strict=False)
    ]
    if rest := ranked[len(_COLOURS) :]:
        label = f"{len(rest)} more ({format_size(sum(at_peak[origin] for origin in rest))} at the peak)"
        bands.append(_Band(label, _OTHER, sizes([a for origin in rest for a in groups[origin]])))
    title = f"{usage.device}: peak {format_exact(peak)}, retained {format_exact(usage.retained)}"
    tick = 1 << max(0, peak.bit_length() - 3)
    return _Chart(title, edges, bands, usage.levels.index(peak), list(range(0, peak + tick + 1, tick)))


def _svg(charts: Sequence[_Chart]) -> str:
    groups, height = [], 0
    for chart in charts:
        elements = "\n".join(_svg_elements(chart))
        groups.append(f'<g transform="translate(0 {height})">\n{elements}\n</g>\n')
        height += _TOP + _PLOT_HEIGHT + _AXIS_HEIGHT + _ROW * (len(chart.bands) + 1)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        f'font-family="sans-serif" font-size="12">\n<rect width="{_WIDTH}" height="{height}" fill="white"/>\n'
        f"{''.join(groups)}</svg>\n"
    )


def _svg_elements(chart: _Chart) -> list[str]:
    bottom, right = _TOP + _PLOT_HEIGHT, _WIDTH - _RIGHT

    def x(index: float) -> float:
        return round(_LEFT + index / chart.edges[-1] * _COLUMNS, 1)

    def y(size: int) -> float:
        return round(bottom - size / chart.ticks[-1] * _PLOT_HEIGHT, 1)

    def text(content: object, left: float, top: float, style: str = "") -> str:
        return f'<text x="{left}" y="{top}" {style}>{escape(str(content))}</text>'

    elements = [text(chart.title, _LEFT, _TOP - 18, 'font-size="15" font-weight="bold"')]
    for tick in chart.ticks:
        elements.append(f'<path d="M{_LEFT} {y(tick)}H{right}" stroke="#dddddd"/>')
        elements.append(text(format_size(tick), _LEFT - 8, y(tick) + 4, 'text-anchor="end"'))
    # Fill each band all the way down to the axis, and draw the highest first. That avoids hairline gaps between bands.
    tops = accumulate((band.sizes for band in chart.bands), lambda a, b: [p + q for p, q in zip(a, b, strict=True)])
    for row, (band, top) in enumerate(reversed(list(zip(chart.bands, tops, strict=True)))):
        steps = "".join(f"V{y(size)}H{x(edge)}" for size, edge in zip(top, chart.edges[1:], strict=True))
        elements.append(f'<path d="M{_LEFT} {bottom}{steps}V{bottom}Z" fill="{band.colour}"/>')
        baseline = bottom + _AXIS_HEIGHT + _ROW * row
        elements.append(f'<rect x="{_LEFT}" y="{baseline - 10}" width="12" height="12" fill="{band.colour}"/>')
        elements.append(text(band.label, _LEFT + 18, baseline))
    return [
        *elements,
        f'<path d="M{x(chart.peak_at + 0.5)} {_TOP}V{bottom}" stroke="black" stroke-dasharray="4 3"/>',
        text("peak", x(chart.peak_at + 0.5), _TOP - 3, 'text-anchor="middle"'),
        text(0, _LEFT, bottom + 18),
        text(_X_LABEL, (_LEFT + right) / 2, bottom + 18, 'text-anchor="middle"'),
        text(f"{chart.edges[-1] - 1:,}", right, bottom + 18, 'text-anchor="end"'),
    ]


def _save_with_matplotlib(charts: Sequence[_Chart], path: Path) -> None:
    try:
        from matplotlib.figure import Figure  # type: ignore[import-not-found, unused-ignore]
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"writing {path.suffix} needs matplotlib. Install it, or write {path.with_suffix('.svg')} instead."
        ) from error

    figure = Figure(figsize=(10, 6 * len(charts)), layout="constrained")
    for row, chart in enumerate(charts, 1):
        axes = figure.add_subplot(len(charts), 1, row, title=chart.title, xlabel=_X_LABEL, xlim=(0, chart.edges[-1]))
        axes.stackplot(
            chart.edges,
            [[*band.sizes, band.sizes[-1]] for band in chart.bands],
            labels=[band.label.replace("$", r"\$") for band in chart.bands],
            colors=[band.colour for band in chart.bands],
            step="post",
        )
        axes.axvline(chart.peak_at + 0.5, color="black", linestyle="--", linewidth=1)
        axes.set_yticks(chart.ticks, [format_size(tick) for tick in chart.ticks])
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.15), frameon=False, fontsize="small")
    figure.savefig(path)
