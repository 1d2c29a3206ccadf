// Line charts in SVG. Text enters the page only through append(), which never parses it.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value); // the policy forbids the attribute
    else node.setAttribute(name, value);
  }
  node.append(...children.flat());
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (value) => `${+(100 * value).toPrecision(3)}%`;
function short(value, digits = 4) {
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e15)) return (+value.toPrecision(digits)).toExponential();
  const power = size < 1e3 ? 0 : Math.floor(Math.log10(size) / 3);
  return +(value / 1000 ** power).toPrecision(digits) + ["", "k", "M", "B", "T"][power];
}

function ticks(low, high, count) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough), first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function logTicks(low, high, count) {
  if (high - low < 1) return ticks(10 ** low, 10 ** high, count);
  if (high - low > 3) return ticks(low, high, count).filter(Number.isInteger).map((power) => 10 ** power);
  const within = (value) => Math.log10(value) >= low && Math.log10(value) <= high;
  return [0, 1, 2, 3, 4].flatMap((up) => [1, 3].map((n) => n * 10 ** (Math.floor(low) + up))).filter(within);
}

const MARKS = {
  restart: { label: "restart", dash: "4 3" },
  rollback: { label: "roll-back", dash: "none" },
  skip: { label: "skip", dash: "1 3" },
};
const lineKey = ({ color, dash }) =>
  svg("svg", { class: "key", style: { color } },
    svg("path", { class: "curve", d: "M0 6H20", "stroke-dasharray": dash }));
const markKey = (kind) =>
  svg("svg", { class: `key ${kind}` },
    svg("path", { class: "mark", d: "M16 0V10", "stroke-dasharray": MARKS[kind].dash }));
const cross = (x, y) => svg("path", { class: "gap", d: `M${x - 3} ${y - 3}l6 6m0 -6l-6 6` });

function showTip(event, rows) {
  const tip = document.getElementById("tip");
  tip.replaceChildren(...rows.map((row) => html("div", {}, row)));
  tip.hidden = !rows.length;
  const place = (at, size, room) => `${Math.max(at + 14 + size > room ? at - 14 - size : at + 14, 0)}px`;
  tip.style.left = "0";
  tip.style.left = place(event.clientX, tip.offsetWidth, innerWidth);
  tip.style.top = place(event.clientY, tip.offsetHeight, innerHeight);
}

const [LEFT, RIGHT, TOP, BOTTOM] = [48, 14, 10, 20];

// `series` are {run, label, color, dash, line, envelope, gaps}, and `marks` are {run, kind, step, text, color}.
// All charts share one `view`, which holds the range shown and turns a run's step into a place on the axis.
class Chart {
  constructor({ title, series, marks, view, format = short, large = false, log = false }) {
    Object.assign(this, { series, marks, view, format });
    this.plot = svg("svg", { class: "plot", role: "img", "aria-label": title });
    this.log = html("input", { type: "checkbox", ...(log && { checked: "" }) });
    this.log.onchange = () => this.draw();
    const keys = large ? series.map((one) => [lineKey(one), one.label]) : [];
    for (const [kind, { label }] of Object.entries(large ? MARKS : {})) {
      if (marks.some((mark) => mark.kind === kind)) keys.push([markKey(kind), label]);
    }
    if (series.some((one) => one.gaps.length)) keys.push(["× not finite"]);
    const caption = html("figcaption", {}, html("h2", {}, title), html("label", {}, this.log, " log"));
    const legend = html("div", { class: "legend" }, keys.map((key) => html("span", {}, key)));
    this.node = html("figure", { class: large ? "large" : "" }, caption, this.plot, legend);
    this.listen();
    new ResizeObserver(() => this.draw()).observe(this.plot);
  }

  // The points in range and their two neighbours, through which the curve leaves the chart.
  visible(run, [steps, values]) {
    const [from, to] = this.view.range();
    const points = steps
      .map((step, index) => ({ step, at: this.view.place(run, step), value: values[index] }))
      .filter(({ value }) => value !== null && (value > 0 || !this.log.checked));
    return points.filter((point, i) => (points[i + 1] ?? point).at >= from && (points[i - 1] ?? point).at <= to);
  }

  draw() {
    const { width, height } = this.plot.getBoundingClientRect(), [from, to] = this.view.range();
    const [w, h, warp] = [width - LEFT - RIGHT, height - TOP - BOTTOM, this.log.checked ? Math.log10 : (v) => v];
    if (w <= 0) return;
    this.drawn = this.series.map((one) => ({
      ...one, points: this.visible(one.run, one.line), extremes: this.visible(one.run, one.envelope ?? [[], []]),
    }));
    const values = this.drawn.flatMap((one) => [...one.points, ...one.extremes]).map(({ value }) => warp(value));
    let [low, high] = values.length ? [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b))) : [0, 1];
    const margin = 0.05 * (high - low || Math.abs(high) || 1);
    [low, high] = [low - margin, high + margin];
    this.x = (at) => ((at - from) / (to - from)) * w;
    this.at = (x) => from + (Math.min(Math.max(x, 0), w) / w) * (to - from);
    this.y = (value) => (1 - (warp(value) - low) / (high - low)) * h;

    const across = ticks(from, to, Math.max(w / 55, 2)).filter(Number.isInteger).map((at) =>
      svg("text", { x: LEFT + this.x(at), y: height - 4, "text-anchor": "middle" }, short(at, 7)));
    const up = (this.log.checked ? logTicks : ticks)(low, high, h / 26).flatMap((value) => [
      svg("path", { class: "grid", d: `M${LEFT} ${TOP + this.y(value)}h${w}` }),
      svg("text", { x: LEFT - 6, y: TOP + this.y(value) + 4, "text-anchor": "end" }, this.format(value)),
    ]);
    const marks = this.marks.map(({ run, kind, step, color }) => {
      const x = this.x(this.view.place(run, step));
      const line =
        svg("path", { d: `M${x} ${kind === "skip" ? 0.8 * h : 0}V${h}`, "stroke-dasharray": MARKS[kind].dash });
      return svg("g", { class: `mark ${kind}`, style: { color } }, line, svg("path", { d: `M${x} ${h - 5}l3 5h-6z` }));
    });
    this.cursor = svg("rect", { class: "cursor", height: h, width: 0 });
    // An inner svg clips what lies outside the range, bar a few pixels for the dots at its ends.
    const frame = { x: LEFT - 4, y: TOP, width: w + 8, height: h, viewBox: `-4 0 ${w + 8} ${h}` };
    const envelopes = this.drawn.filter(({ extremes }) => extremes.length).map(({ extremes, color }) =>
      svg("path", { class: "envelope", d: this.path(extremes), style: { color } }));
    const traces = this.drawn.map((one) => this.trace(one));
    this.plot.replaceChildren(...across, ...up, svg("svg", frame, envelopes, marks, traces, this.cursor));
  }

  path(points) {
    return points.map(({ at, value }, n) =>
      `${n ? "L" : "M"}${this.x(at).toFixed(1)} ${this.y(value).toFixed(1)}`).join("");
  }

  trace({ run, color, dash, points, gaps }) {
    const dot = ({ at, value }) => svg("circle", { class: "dot", cx: this.x(at), cy: this.y(value), r: 2.5 });
    return svg("g", { style: { color } },
      svg("path", { class: "curve", d: this.path(points), "stroke-dasharray": dash }),
      points.length <= 40 ? points.map(dot) : [],
      gaps.map(([step]) => cross(this.x(this.view.place(run, step)), 4)));
  }

  listen() {
    let start = null;
    const offset = (event) => event.clientX - this.plot.getBoundingClientRect().left - LEFT;
    this.plot.onpointerdown = (event) => {
      start = offset(event);
      this.plot.setPointerCapture(event.pointerId);
    };
    this.plot.onpointerup = (event) => {
      const ends = [start, offset(event)].sort((a, b) => a - b);
      if (start !== null && ends[1] - ends[0] > 5) this.view.zoom(ends.map(this.at));
      start = null;
    };
    this.plot.onpointermove = (event) => {
      const x = offset(event);
      fill(this.cursor, { x: Math.min(x, start ?? x), width: Math.abs(x - (start ?? x)) + 1 }, []);
      showTip(event, this.readings(x));
    };
    this.plot.onpointerleave = (event) => {
      start = null;
      this.cursor.setAttribute("width", 0);
      showTip(event, []);
    };
  }

  readings(x) {
    const distance = (at) => Math.abs(this.x(at) - x);
    const text = ({ value, step }) => `${this.format(value)} at step ${whole(step)}`;
    const rows = this.drawn.filter((one) => one.points.length).map((one) => {
      const nearest = one.points.reduce((a, b) => (distance(b.at) < distance(a.at) ? b : a));
      const [peak] = one.extremes.filter(({ at }) => distance(at) <= 3).sort((a, b) => b.value - a.value);
      return [lineKey(one), `${one.label}: ${text(nearest)}${peak ? ` (a mean; highest ${text(peak)})` : ""}`];
    });
    const near = this.marks.filter(({ run, step }) => distance(this.view.place(run, step)) <= 4).slice(0, 5);
    return [...rows, ...near.map((mark) => [markKey(mark.kind), `Step ${whole(mark.step)}: ${mark.text}`])];
  }
}
