"""An analysis as one HTML page, with no script and no other file."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources

from pyqpipe.analysis.figures import Figures, Histogram, Layer, decibels
from pyqpipe.model.summary import SKIP_HEADS
from pyqpipe.simulation.metrics import EXACT

_WIDTH, _HEIGHT, _LEFT, _BOTTOM = 460, 170, 44, 24


def _size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> str:
    """The cells are HTML."""
    lines = ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
    head, body = "".join(f"<th>{each}</th>" for each in heads), "".join(f"<tr>{line}</tr>\n" for line in lines)
    return (
        f'<div class="scroll"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'
    )


def _bar(*shares: float) -> str:
    return '<div class="bar">' + "".join(f'<span style="width:{share:.1%}"></span>' for share in shares) + "</div>"


def _name(layer: Layer) -> str:
    return f"<code>{escape(layer.name)}</code>"


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _picture(label: str, width: int, height: int, marks: Iterable[str]) -> str:
    return f'<svg role="img" aria-label="{escape(label)}" viewBox="0 0 {width} {height}">{"".join(marks)}</svg>'


def _headline(analysis: Figures) -> str:
    summary = analysis.summary
    figures = [
        (
            _size(summary.bytes_after),
            f"of weights, {summary.bytes_after / max(summary.bytes_before, 1):.1%} of the original",
        ),
        (f"{summary.integer_share:.1%}", "of multiplies in integers"),
    ]
    if analysis.snr is not None:
        unit = " dB" * (analysis.snr < EXACT)
        figures.append((decibels(analysis.snr) + unit, f"against float, simulated on {analysis.samples} samples"))
    return '<div class="figures">' + "".join(f"<p><b>{big}</b>{small}</p>" for big, small in figures) + "</div>"


def _course(layers: Sequence[Layer]) -> str:
    """Both errors along the graph."""
    ordered, width = sorted(layers, key=lambda layer: layer.position), 2 * _WIDTH
    series = {"accumulated": [each.accumulated_snr for each in ordered], "own": [each.own_snr for each in ordered]}
    known = [snr for values in series.values() for snr in values if snr is not None and abs(snr) < EXACT]
    if not known:
        return ""
    low, high = 10 * math.floor(min(known) / 10), 10 * math.floor(max(known) / 10) + 10

    def y(snr: float) -> float:
        return 8 + (high - min(max(snr, low), high)) / (high - low) * (_HEIGHT + 40 - _BOTTOM)

    marks = [_text(width - 4, _HEIGHT + 44, "end", "layers, from input to output")]
    for level in range(low, high + 1, 10 if high - low <= 80 else 20):
        marks.append(f'<path class="grid" d="M{_LEFT} {y(level):.1f}H{width}"/>')
        marks.append(_text(_LEFT - 6, y(level) + 4, "end", f"{level} dB"))
    xs = [_LEFT + (at + 0.5) / len(ordered) * (width - _LEFT) for at in range(len(ordered))]
    for kind, values in series.items():
        points = [
            (x, snr, each) for x, snr, each in zip(xs, values, ordered, strict=True) if snr is not None and snr < EXACT
        ]
        if kind == "accumulated":
            marks.append('<polyline points="' + " ".join(f"{x:.1f},{y(snr):.1f}" for x, snr, _ in points) + '"/>')
        for x, snr, layer in points:
            title = f"<title>{escape(layer.name)}: {kind} {snr:.1f} dB</title>"
            marks.append(f'<circle class="{kind}" cx="{x:.1f}" cy="{y(snr):.1f}" r="3">{title}</circle>')
    legend = '<p class="legend"><i class="own"></i>own <i class="accumulated"></i>accumulated</p>'
    return legend + _picture("Errors by layer", width, _HEIGHT + 50, marks)


def _errors(analysis: Figures) -> Iterator[str]:
    yield "<h2>Error by layer</h2>"
    if analysis.samples:
        yield (
            "<p>Signal-to-noise ratios against float in dB, so lower is worse. <b>Own</b> is that of the output "
            "if only this layer is compressed, <b>local</b> that of the layer's result from float inputs, and "
            "<b>accumulated</b> that of its result in the whole compressed model.</p>"
        )
        yield _course(analysis.layers)
    else:
        yield "<p>No samples were given, so only the weights' signal-to-noise ratios are known, in dB.</p>"
    snrs = [layer.own_snr if analysis.samples else layer.weight_snr for layer in analysis.layers]
    noises = [0 if snr is None or snr >= EXACT else 10 ** (-snr / 10) for snr in snrs]
    total, most = sum(noises) or 1, max(noises, default=0) or 1
    rows = (
        [
            _name(layer),
            *map(decibels, (layer.own_snr, layer.local_snr, layer.accumulated_snr, layer.weight_snr)),
            f"{noise / total:.1%}",
            _bar(noise / most),
        ]
        for layer, noise in zip(analysis.layers, noises, strict=True)
    )
    yield _table(["Layer", "Own", "Local", "Accumulated", "Weight", "Share of noise", ""], rows, "errors")


def _histogram(plot: Histogram) -> str:
    width, floor, tallest = _WIDTH - 16, _HEIGHT - _BOTTOM, math.log1p(max(plot.counts))

    def x(value: float) -> float:
        return 8 + (value - plot.low) / (plot.high - plot.low) * width

    step, marks = width / len(plot.counts), []
    if plot.kept:
        left, right = map(x, plot.kept)
        marks.append(f'<rect class="kept" x="{left:.1f}" y="2" width="{right - left:.1f}" height="{floor - 2}"/>')
    for at, count in enumerate(plot.counts):
        if height := math.log1p(count) / tallest * (floor - 10):
            place = f'x="{8 + at * step:.1f}" y="{floor - height:.1f}"'
            marks.append(f'<rect {place} width="{step - 0.6:.1f}" height="{height:.1f}"/>')
    marks.append(f'<path class="grid" d="M8 {floor}h{width}"/>')
    marks += [
        _text(8, _HEIGHT - 8, "start", f"{plot.low:.3g}"),
        _text(8 + width, _HEIGHT - 8, "end", f"{plot.high:.3g}"),
    ]
    if 50 < x(0) < width - 34:
        marks.append(_text(x(0), _HEIGHT - 8, "middle", "0"))
    about = "its range varies, by row or by channel"
    if plot.kept:
        clipped = f"{100 * plot.clipped:.2g}%" if plot.clipped > 1e-12 else "none"
        about = f"codes cover {plot.kept[0]:.3g} to {plot.kept[1]:.3g}, and clip {clipped} of the values"
    caption = f"The {plot.role} of <code>{escape(plot.layer)}</code><br><small>{about}</small>"
    picture = _picture(plot.tensor, _WIDTH, _HEIGHT, marks)
    return f"<figure><figcaption>{caption}</figcaption>{picture}</figure>"


def _sizes(layers: Sequence[Layer]) -> str:
    most = max((max(layer.bytes_before, layer.bytes) for layer in layers), default=0) or 1
    rows = (
        [
            _name(each),
            _size(each.bytes_before),
            _size(each.bytes),
            escape(each.precision),
            _bar(each.bytes / most, max(each.bytes_before - each.bytes, 0) / most),
        ]
        for each in sorted(layers, key=lambda layer: -layer.bytes)
    )
    return _table(["Layer", "Before", "After", "Precision", ""], rows, "sizes")


def _skips(analysis: Figures) -> Iterator[str]:
    names = defaultdict(list)
    for skip in analysis.summary.skips:
        names[skip.kind, skip.reason].append(f"<code>{escape(skip.name)}</code>")
    for (kind, reason), group in names.items():
        yield f"<p>{SKIP_HEADS[kind]}, because {escape(reason)}:<br>{', '.join(group)}</p>"
    if not names:
        yield "<p>Nothing was skipped.</p>"


def page(analysis: Figures, title: str) -> str:
    notices = dict.fromkeys((*analysis.summary.notices, *analysis.notices))
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}: compression report</title>",
        f"<style>{resources.files(__package__).joinpath('page.css').read_text('utf-8')}</style></head><body>",
        f"<h1>{escape(title)}</h1>",
        _headline(analysis),
        *(f'<p class="notice">{escape(notice)}</p>' for notice in notices),
        *_errors(analysis),
    ]
    if analysis.histograms:
        parts.append("<h2>The worst layers' tensors</h2>")
        parts.append(
            "<p>The values before quantization, with counts on a logarithmic scale. Codes cover the shaded range.</p>"
        )
        parts.append(f'<div class="plots">{"".join(map(_histogram, analysis.histograms))}</div>')
    parts += [
        "<h2>Size by layer</h2>",
        _sizes(analysis.layers),
        "<h2>Skips</h2>",
        *_skips(analysis),
        "</body></html>\n",
    ]
    return "\n".join(parts)
