// Line charts in SVG, with the helpers for elements and numbers that page.js uses too.
// Text enters the page only through append(), which never parses it as HTML.

// ---- Elements

/** Set a node's attributes and append its children, which are nodes, strings, or arrays of those. */
function populate(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") {
      Object.assign(node.style, value); // the content security policy forbids the attribute
    } else {
      node.setAttribute(name, value);
    }
  }
  node.append(...children.flat());
  return node;
}

function html(tag, attributes = {}, ...children) {
  return populate(document.createElement(tag), attributes, children);
}

function svg(tag, attributes = {}, ...children) {
  return populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// ---- Numbers

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

/** Round to significant digits. The result is a number, so it prints without trailing zeros. */
function roundTo(value, digits) {
  return Number(value.toPrecision(digits));
}

function formatInteger(value) {
  return Math.round(value).toLocaleString("en");
}

function formatPercent(fraction) {
  return `${roundTo(100 * fraction, 3)}%`;
}

/** Format as in 0.25, 12.5k or 1.2B, and with an exponent if the value is very small or very large. */
function formatCompact(value, digits = 4) {
  const magnitude = Math.abs(value);
  if (magnitude !== 0 && (magnitude < 1e-3 || magnitude >= 1e15)) return roundTo(value, digits).toExponential();
  const thousands = magnitude < 1e3 ? 0 : Math.floor(Math.log10(magnitude) / 3);
  const suffix = ["", "k", "M", "B", "T"][thousands];
  return roundTo(value / 1000 ** thousands, digits) + suffix;
}

/** About `count` round values from `low` to `high`, spaced by 1, 2 or 5 times a power of ten. */
function linearTicks(low, high, count) {
  const minSpacing = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(minSpacing));
  const spacing = power * [1, 2, 5, 10].find((factor) => factor * power >= minSpacing);
  const first = Math.ceil(low / spacing);
  const last = Math.floor(high / spacing);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * spacing);
}

/** Round values for a logarithmic axis that runs from 10 ** `low` to 10 ** `high`. */
function logTicks(low, high, count) {
  const decades = high - low;
  if (decades < 1) return linearTicks(10 ** low, 10 ** high, count);
  if (decades > 3) {
    const exponents = linearTicks(low, high, count).filter(Number.isInteger);
    return exponents.map((exponent) => 10 ** exponent);
  }
  const candidates = [];
  for (let exponent = Math.floor(low); exponent <= Math.ceil(high); exponent++) {
    candidates.push(10 ** exponent, 3 * 10 ** exponent);
  }
  return candidates.filter((value) => Math.log10(value) >= low && Math.log10(value) <= high);
}

/** The range of an axis that shows all of `values`, with a margin of 5% at each end. */
function paddedRange(values) {
  let low = 0;
  let high = 1;
  if (values.length) {
    low = values.reduce((a, b) => Math.min(a, b)); // too many values to spread into one call
    high = values.reduce((a, b) => Math.max(a, b));
  }
  const margin = 0.05 * (high - low || Math.abs(high) || 1);
  return [low - margin, high + margin];
}

// ---- Legends and the tooltip

// The kinds of event that a chart marks with a vertical line.
const MARK_KINDS = {
  restart: { label: "restart", dash: "4 3" },
  rollback: { label: "rollback", dash: "none" },
  skip: { label: "skip", dash: "1 3", isShort: true },
  spike: { label: "spike", dash: "none", isShort: true },
  stage: { label: "new stage", dash: "8 2 2 2" },
};

function seriesIcon({ color, dash }) {
  const line = svg("path", { class: "curve", d: "M0 6H20", "stroke-dasharray": dash });
  return svg("svg", { class: "key", style: { color } }, line);
}

function markIcon(kind) {
  const line = svg("path", { class: "mark", d: "M16 0V10", "stroke-dasharray": MARK_KINDS[kind].dash });
  return svg("svg", { class: `key ${kind}` }, line);
}

/** Where the tooltip starts along one axis: after the pointer, or before it if the window has no room there. */
function tooltipOffset(pointer, tooltipSize, windowSize) {
  const gap = 14;
  const overflows = pointer + gap + tooltipSize > windowSize;
  const offset = overflows ? pointer - gap - tooltipSize : pointer + gap;
  return `${Math.max(offset, 0)}px`;
}

/** Show `rows` beside the pointer. With no rows, the tooltip is hidden. */
function showTooltip(event, rows) {
  const tooltip = document.getElementById("tip");
  tooltip.replaceChildren(...rows.map((row) => html("div", {}, row)));
  tooltip.hidden = rows.length === 0;
  tooltip.style.left = "0"; // so that the window's edge does not squeeze it while it is measured
  tooltip.style.left = tooltipOffset(event.clientX, tooltip.offsetWidth, innerWidth);
  tooltip.style.top = tooltipOffset(event.clientY, tooltip.offsetHeight, innerHeight);
}

// ---- The chart

const MARGIN = { left: 48, right: 14, top: 10, bottom: 20 }; // pixels around the plot area
const MAX_POINTS_WITH_DOTS = 40;
const MIN_ZOOM_DRAG = 5; // pixels

/**
 * A line chart with a tooltip, a switch for a logarithmic y-axis, and zooming by dragging. `node` is its element.
 *
 * Each of `series` is {run, label, color, dash, line, envelope, gaps}; see `curve` in downsample.py for the last three.
 * Each of `marks` is {run, kind, step, text, command, color}. `onMarkClick` gets the marks under a click.
 * All charts share one `xAxis`. A "position" is a place on it, in steps or tokens; x and y are pixels of the plot area.
 */
class Chart {
  constructor({ title, series, marks, onMarkClick, xAxis, format = formatCompact, large = false, log = false }) {
    this.series = series;
    this.marks = marks;
    this.onMarkClick = onMarkClick;
    this.xAxis = xAxis;
    this.format = format;
    this.plot = svg("svg", { class: "plot", role: "img", "aria-label": title });
    this.logCheckbox = html("input", { type: "checkbox" });
    this.logCheckbox.defaultChecked = log;
    this.logCheckbox.onchange = () => this.draw();

    const caption = html("figcaption", {}, html("h2", {}, title), html("label", {}, this.logCheckbox, " log"));
    this.node = html("figure", { class: large ? "large" : "" }, caption, this.plot, this.legend(large));
    this.addPointerHandlers();
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  /** Only a large chart has room to name its series and marks. */
  legend(large) {
    const entries = [];
    if (large) {
      for (const series of this.series) entries.push([seriesIcon(series), series.label]);
      for (const [kind, { label }] of Object.entries(MARK_KINDS)) {
        if (this.marks.some((mark) => mark.kind === kind)) entries.push([markIcon(kind), label]);
      }
    }
    if (this.series.some((series) => series.gaps.length)) entries.push(["× not finite"]);
    return html("div", { class: "legend" }, entries.map((entry) => html("span", {}, entry)));
  }

  draw() {
    const box = this.plot.getBoundingClientRect();
    const width = box.width - MARGIN.left - MARGIN.right;
    if (width <= 0) return;
    this.width = width;
    this.height = box.height - MARGIN.top - MARGIN.bottom;
    this.xRange = this.xAxis.range();
    this.visibleSeries = this.series.map((series) => ({
      ...series,
      points: this.visiblePoints(series.run, series.line),
      extremes: this.visiblePoints(series.run, series.envelope ?? [[], []]),
    }));
    const allPoints = this.visibleSeries.flatMap((series) => [...series.points, ...series.extremes]);
    this.yRange = paddedRange(allPoints.map((point) => this.scaled(point.value)));

    const envelopes = this.visibleSeries.filter((series) => series.extremes.length).map((series) =>
      svg("path", { class: "envelope", d: this.pathThrough(series.extremes), style: { color: series.color } }));
    const marks = this.marks.map((mark) => this.drawMark(mark));
    const curves = this.visibleSeries.map((series) => this.drawCurve(series));
    this.cursor = svg("rect", { class: "cursor", height: this.height, width: 0 });

    // An inner svg clips what lies outside the range, except for a few pixels for the dots at its ends.
    const padding = 4;
    const paddedWidth = this.width + 2 * padding;
    const frame = {
      x: MARGIN.left - padding,
      y: MARGIN.top,
      width: paddedWidth,
      height: this.height,
      viewBox: `${-padding} 0 ${paddedWidth} ${this.height}`,
    };
    const plotArea = svg("svg", frame, envelopes, marks, curves, this.cursor);
    this.plot.replaceChildren(...this.drawXLabels(box.height - 4), ...this.drawYGrid(), plotArea);
  }

  /** The points in range and their two neighbours, through which the curve leaves the chart. */
  visiblePoints(run, [steps, values]) {
    const [from, to] = this.xRange;
    const points = steps
      .map((step, index) => ({ step, position: this.xAxis.position(run, step), value: values[index] }))
      .filter(({ value }) => value !== null && (value > 0 || !this.logCheckbox.checked));
    return points.filter((point, index) => {
      const previous = points[index - 1] ?? point;
      const next = points[index + 1] ?? point;
      return next.position >= from && previous.position <= to;
    });
  }

  scaled(value) {
    return this.logCheckbox.checked ? Math.log10(value) : value;
  }

  toX(position) {
    const [from, to] = this.xRange;
    return ((position - from) / (to - from)) * this.width;
  }

  toPosition(x) {
    const [from, to] = this.xRange;
    return from + (clamp(x, 0, this.width) / this.width) * (to - from);
  }

  toY(value) {
    const [low, high] = this.yRange;
    return (1 - (this.scaled(value) - low) / (high - low)) * this.height;
  }

  stepToX(run, step) {
    return this.toX(this.xAxis.position(run, step));
  }

  drawXLabels(y) {
    const count = Math.max(this.width / 55, 2);
    const positions = linearTicks(...this.xRange, count).filter(Number.isInteger);
    return positions.map((position) => {
      const x = MARGIN.left + this.toX(position);
      return svg("text", { x, y, "text-anchor": "middle" }, formatCompact(position, 7));
    });
  }

  drawYGrid() {
    const ticks = this.logCheckbox.checked ? logTicks : linearTicks;
    return ticks(...this.yRange, this.height / 26).flatMap((value) => {
      const y = MARGIN.top + this.toY(value);
      const line = svg("path", { class: "grid", d: `M${MARGIN.left} ${y}h${this.width}` });
      const label = svg("text", { x: MARGIN.left - 6, y: y + 4, "text-anchor": "end" }, this.format(value));
      return [line, label];
    });
  }

  drawMark({ run, kind, step, color }) {
    const x = this.stepToX(run, step);
    const top = MARK_KINDS[kind].isShort ? 0.8 * this.height : 0;
    const line = svg("path", { d: `M${x} ${top}V${this.height}`, "stroke-dasharray": MARK_KINDS[kind].dash });
    const triangle = svg("path", { d: `M${x} ${this.height - 5}l3 5h-6z` });
    return svg("g", { class: `mark ${kind}`, style: { color } }, line, triangle);
  }

  /** A series' line, with dots if it has few points, and a cross at the top wherever its value was not finite. */
  drawCurve({ run, color, dash, points, gaps }) {
    const line = svg("path", { class: "curve", d: this.pathThrough(points), "stroke-dasharray": dash });
    const dottedPoints = points.length <= MAX_POINTS_WITH_DOTS ? points : [];
    const dots = dottedPoints.map(({ position, value }) =>
      svg("circle", { class: "dot", cx: this.toX(position), cy: this.toY(value), r: 2.5 }));
    const crosses = gaps.map(([step]) =>
      svg("path", { class: "gap", d: `M${this.stepToX(run, step) - 3} 1l6 6m0 -6l-6 6` }));
    return svg("g", { style: { color } }, line, dots, crosses);
  }

  pathThrough(points) {
    const commands = points.map(({ position, value }, index) => {
      const command = index === 0 ? "M" : "L";
      return `${command}${this.toX(position).toFixed(1)} ${this.toY(value).toFixed(1)}`;
    });
    return commands.join("");
  }

  addPointerHandlers() {
    let dragStart = null;
    const pointerX = (event) => event.clientX - this.plot.getBoundingClientRect().left - MARGIN.left;

    this.plot.onpointerdown = (event) => {
      dragStart = pointerX(event);
      this.plot.setPointerCapture(event.pointerId);
    };
    this.plot.onpointerup = (event) => {
      if (dragStart === null) return;
      const left = Math.min(dragStart, pointerX(event));
      const right = Math.max(dragStart, pointerX(event));
      if (right - left > MIN_ZOOM_DRAG) {
        this.xAxis.zoom([this.toPosition(left), this.toPosition(right)]);
      } else {
        this.onMarkClick(this.marksNear(left));
      }
      dragStart = null;
    };
    this.plot.onpointermove = (event) => {
      const x = pointerX(event);
      const anchor = dragStart ?? x; // the cursor is a line, or while dragging the selected range
      this.cursor.setAttribute("x", Math.min(x, anchor));
      this.cursor.setAttribute("width", Math.abs(x - anchor) + 1);
      showTooltip(event, this.tooltipRows(x));
    };
    this.plot.onpointerleave = (event) => {
      dragStart = null;
      this.cursor.setAttribute("width", 0);
      showTooltip(event, []);
    };
  }

  /** Each series' value nearest to the pointer's `x`, and then the marks under it. */
  tooltipRows(x) {
    const distance = (point) => Math.abs(this.toX(point.position) - x);
    const describe = (point) => `${this.format(point.value)} at step ${formatInteger(point.step)}`;

    const rows = [];
    for (const series of this.visibleSeries) {
      if (!series.points.length) continue;
      const nearest = series.points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
      let text = `${series.label}: ${describe(nearest)}`;
      const nearbyExtremes = series.extremes.filter((point) => distance(point) <= 3);
      const [highest] = nearbyExtremes.sort((a, b) => b.value - a.value);
      if (highest) text += ` (a mean; highest ${describe(highest)})`;
      rows.push([seriesIcon(series), text]);
    }

    for (const mark of this.marksNear(x).slice(0, 5)) {
      const hint = mark.command ? ". Click for the command that shows the batch" : "";
      rows.push([markIcon(mark.kind), `Step ${formatInteger(mark.step)}: ${mark.text}${hint}`]);
    }
    return rows;
  }

  marksNear(x) {
    return this.marks.filter((mark) => Math.abs(this.stepToX(mark.run, mark.step) - x) <= 4);
  }
}
