// The sections of the page, from the runs' data. It shares one module with charts.js.

const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent), several = runs.length > 1;
const hue = (index) => `var(--c${index % 8})`;
const DASHES = ["none", "6 3", "2 2", "8 3 2 3"];
runs.forEach((run, index) => {
  run.color = hue(index);
  run.label = runs.filter((other) => other.name === run.name).length > 1 ? run.location : run.name;
});

const swatch = (background) => html("span", { class: "swatch", style: { background } });
const named = (run) => (several ? [swatch(run.color), run.label] : [run.label]);
const heading = (run) => (several ? [html("h3", {}, named(run))] : []);
const note = (text) => html("p", { class: "muted" }, text);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const table = (head, rows) =>
  html("table", {}, [head, ...rows].map((row, n) =>
    html("tr", {}, row.map((cell) => html(n ? "td" : "th", {}, cell)))));

function section(id, children) {
  byId(id).append(...children);
  byId(id).hidden = !children.length;
}

function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${+(seconds / size).toPrecision(3)} ${unit}`;
}

const view = {
  charts: [],
  shown: null,
  range() {
    return this.shown ?? [0, Math.max(1, ...runs.map((run) => this.place(run, run.summary.step)))];
  },
  place(run, step) {
    if (byId("axis").value === "steps") return step;
    const [steps, tokens] = run.tokens, found = steps.findIndex((known) => known >= step);
    const after = found < 0 ? steps.length - 1 : found,
      [from, before] = [steps[after - 1] ?? 0, tokens[after - 1] ?? 0];
    return before + ((tokens[after] - before) * (step - from)) / (steps[after] - from) || 0;
  },
  zoom(range) {
    this.shown = range && range[1] - range[0] >= 1 ? range : null;
    byId("whole").disabled = !this.shown;
    this.charts.forEach((chart) => chart.draw());
  },
};

function summary() {
  const count = (run, kind) => run.marks.filter((mark) => mark.kind === kind).length;
  const metric = (key, format) => (run) => (key in run.summary ? format(run.summary[key]) : "–");
  const columns = {
    Run: (run) => [...named(run), html("div", { class: "muted" }, run.label === run.location ? "" : run.location)],
    Steps: metric("step", whole),
    Tokens: metric("tokens", short),
    "Training loss": metric("loss/train/total", short),
    "Validation loss": metric("loss/eval", short),
    "Tokens/s, median": metric("throughput/tokens_per_sec", whole),
    "MFU, median": metric("throughput/mfu", percent),
    Time: (run) => duration(sum(Object.values(run.time))),
    Restarts: (run) => whole(count(run, "restart")),
    Skips: metric("skips", whole),
    "Roll-backs": (run) => whole(count(run, "rollback")),
  };
  return [table(Object.keys(columns), runs.map((run) => Object.values(columns).map((cell) => cell(run))))];
}

function charts() {
  const plain = (key) =>
    key.replace(/^loss\/train\/total$/, "training").replace(/^loss\/eval(\/|$)/, "validation$1")
      .replace(/^loss\/average\/([^/]+)\/eval/, "average $1").replace("/", " ");
  const kinds = [
    { title: "Loss", keys: /^loss\/(train\/total|eval)$/, large: true },
    { title: "Validation loss", keys: /^loss\/(average\/[^/]+\/)?eval/, large: true },
    { title: "Task accuracy", keys: /^acc(_norm)?\//, large: true, format: percent },
    { title: "Learning rate", keys: /^lr$/ },
    { title: "Gradient norm", keys: /^grad_norm$/, log: true },
    { title: "Tokens per second", keys: /^throughput\/tokens_per_sec$/ },
    { title: "MFU", keys: /^throughput\/mfu$/, format: percent },
  ];
  const marks = runs.flatMap((run) => run.marks.map((mark) => ({ ...mark, run, color: several ? run.color : "" })));
  const first = (key) => ["loss/eval", "loss/train/total"].indexOf(key);
  const every = [...new Set(runs.flatMap((run) => Object.keys(run.curves)))].sort().sort((a, b) => first(b) - first(a));
  for (const kind of kinds) {
    const keys = every.filter((key) => kind.keys.test(key));
    // Colour tells runs apart, and dashes their curves. A single run has the colours to itself.
    const series = runs.flatMap((run, number) => keys.flatMap((key, index) => key in run.curves ? {
      ...run.curves[key],
      run,
      label: several ? `${run.label}${keys.length > 1 || kind.large ? `, ${plain(key)}` : ""}` : plain(key),
      color: several ? run.color : hue(index + (kind.title === "Validation loss")),
      dash: DASHES[(several ? index + Math.floor(number / 8) : Math.floor(index / 8)) % DASHES.length],
    } : []));
    if (series.length) view.charts.push(new Chart({ ...kind, series, marks, view }));
  }
  return view.charts.length ? view.charts.map((chart) => chart.node) : [note("No step has been logged yet.")];
}

function time(run) {
  const order = ["forward", "data_wait", "backward", "communication", "optimizer", "validation", "checkpoint", "other"];
  const parts = Object.entries(run.time), total = sum(Object.values(run.time));
  const color = (part) => hue(Math.max(order.indexOf(part), 0));
  const text = (part, seconds) =>
    `${part.replace("_", " ")} ${duration(seconds)} (${+((100 * seconds) / total).toFixed(1)}%)`;
  const piece = ([part, seconds]) =>
    html("span", { title: text(part, seconds), style: { background: color(part), flexGrow: (100 * seconds) / total } });
  const key = ([part, seconds]) => html("span", {}, swatch(color(part)), text(part, seconds));
  if (!total) return [];
  return [...heading(run),
    html("div", { class: "bar" }, parts.map(piece)), html("div", { class: "legend" }, parts.map(key))];
}

function heatMap({ block, steps, percent: rows }) {
  const size = { width: steps.length, height: rows.length, style: { height: `${Math.max(80, 2 * rows.length)}px` } };
  const canvas = html("canvas", { ...size, role: "img", "aria-label": `Expert load in block ${block}` });
  const paint = () => {
    const theme = getComputedStyle(document.documentElement), pen = canvas.getContext("2d");
    const [cold, even, hot, idle] = ["cold", "even", "hot", "idle"].map((name) =>
      theme.getPropertyValue(`--${name}`).match(/\w\w/g).map((hex) => parseInt(hex, 16)));
    const image = pen.createImageData(steps.length, rows.length);
    rows.flat().forEach((share, index) => {
      const [end, far] = [share < 100 ? cold : hot, Math.min(Math.abs(Math.log2(share / 100)) / 2, 1)];
      image.data.set([...(share ? even.map((own, n) => own + far * (end[n] - own)) : idle), 255], 4 * index);
    });
    pen.putImageData(image, 0, 0);
  };
  paint();
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  canvas.onpointermove = (event) => {
    const cell = (share, count) => Math.min(Math.max(Math.floor(share * count), 0), count - 1);
    const column = cell(event.offsetX / canvas.clientWidth, steps.length);
    const expert = cell(event.offsetY / canvas.clientHeight, rows.length);
    showTip(event, [`Expert ${expert}, up to step ${whole(steps[column])}: ${rows[expert][column]}% of an even share`]);
  };
  canvas.onpointerleave = (event) => showTip(event, []);
  const ends = [`step ${whole(steps[0])}`, `block ${block}`, whole(steps.at(-1))].map((text) => html("span", {}, text));
  return html("div", {}, canvas, html("div", { class: "ends muted" }, ends));
}

function experts() {
  const routed = runs.filter((run) => run.experts.length);
  const scale = { idle: "no token", cold: "a quarter or less", even: "an even share", hot: "four times or more" };
  const keys = Object.entries(scale).map(([name, text]) => html("span", {}, swatch(`var(--${name})`), text));
  const maps = routed.flatMap((run) => [...heading(run), html("div", { class: "tiles" }, run.experts.map(heatMap))]);
  return routed.length ? [...maps,
    html("p", { class: "legend" }, html("span", {}, "A row for each expert:"), keys)] : [];
}

function samples(run) {
  const { count, shown } = run.samples;
  if (!count) return [];
  const choice = html("select", {}, shown.map(({ step }) => html("option", {}, whole(step))));
  const tiles = html("div", { class: "tiles" }), cut = note("");
  choice.onchange = () => {
    const own = shown[choice.selectedIndex];
    tiles.replaceChildren(...own.texts.map(([prompt, rest]) => html("pre", {}, html("b", {}, prompt), rest)));
    const part =
      `${own.texts.length} of ${own.count} samples, from ${shown.length} of ${count} steps. All are in samples/.`;
    cut.textContent = own.texts.length < own.count || shown.length < count ? part : "";
  };
  choice.selectedIndex = shown.length - 1;
  choice.onchange();
  return [...heading(run), html("label", {}, "Step ", choice), tiles, cut];
}

function events() {
  const rows = runs.flatMap((run) =>
    run.marks.map(({ step, kind, text }) => [named(run), whole(step), [markKey(kind), text]]));
  const fold = html("details", rows.length <= 12 ? { open: "" } : {}, html("summary", {}, `${rows.length} in all`));
  return rows.length ? [fill(fold, {}, [table(["Run", "Step", "What happened"], rows)])] : [];
}

function settings() {
  const keys = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const list = (own) =>
    table(["Key", ...runs.map(named)], own.map((key) => [key, ...runs.map((run) => run.settings[key] ?? "–")]));
  const differing = keys.filter((key) => runs.some((run) => run.settings[key] !== runs[0].settings[key]));
  const all = html("details", {}, html("summary", {}, `All ${keys.length}`), list(keys));
  return keys.length ? [...(differing.length ? [note("Those that differ"), list(differing)] : []), all] : [];
}

document.title = document.querySelector("h1").textContent = runs.map((run) => run.name).join(" · ");
byId("whole").onclick = byId("axis").onchange = () => view.zoom(null);
section("summary", summary());
section("charts", charts());
section("time", runs.flatMap(time));
section("experts", experts());
section("samples", runs.flatMap(samples));
section("events", events());
section("settings", settings());
