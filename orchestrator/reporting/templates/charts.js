// Draws each chart with uPlot, and adds a readout and zooming that work by mouse, by touch and by keyboard.

const HEIGHT = 220;
const MAX_DOTS = 40;
const POWERS = [...Array(10).keys()].map((power) => 10 ** power);
const ROUND_NUMBERS = POWERS.flatMap((power) => [1, 2, 2.5, 5].map((factor) => factor * power)).filter(Number.isInteger);
const ROUND_TIMES = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800].concat(
  ROUND_NUMBERS.map((hours) => 3600 * hours),
);

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function themeColour(name) {
  return () => getComputedStyle(document.body).getPropertyValue(name);
}

function formatValue(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  if (rounded !== 0 && Math.abs(rounded) < 1e-3) return rounded.toExponential();
  return rounded.toLocaleString("en", { maximumSignificantDigits: digits });
}

function formatStep(step) {
  return step.toLocaleString("en");
}

function formatTime(seconds) {
  if (seconds < 120) return `${formatValue(seconds)} s`;
  return seconds < 7200 ? `${formatValue(seconds / 60)} min` : `${formatValue(seconds / 3600)} h`;
}

function nearestIndex(xs, x) {
  const after = xs.findIndex((other) => other >= x);
  if (after < 0) return xs.length - 1;
  return after > 0 && x - xs[after - 1] < xs[after] - x ? after - 1 : after;
}

// uPlot labels only whole decades and their multiples, which leaves a narrow range with one or two labels.
function logTicks(plot, axis, low, high) {
  const ticks = [];
  for (let decade = Math.floor(Math.log10(low)); decade <= Math.log10(high); decade++) {
    ticks.push(...(high / low > 500 ? [1] : [1, 2, 5]).map((factor) => factor * 10 ** decade));
  }
  const inside = ticks.filter((tick) => low <= tick && tick <= high);
  if (inside.length >= 3) return inside.filter((_, index) => index % Math.ceil(inside.length / 8) === 0);
  const digits = Math.max(2, 2 - Math.floor(Math.log10(high / low - 1)));
  return [1, 3, 5, 7].map((eighths) => Number((low * (high / low) ** (eighths / 8)).toPrecision(digits)));
}

class Chart {
  constructor(figure, { lines, marks, may_be_log }) {
    Object.assign(this, { figure, lines, marks, axis: figure.dataset.axis, box: figure.querySelector(".plot") });
    this.data = uPlot.join(lines.map((line) => [line[this.axis], line.values]));
    this.xs = this.data[0];
    this.whole = [0, this.xs.at(-1) || 1];
    this.range = this.whole;
    this.index = null;
    this.addReadout();

    const values = lines.flatMap((line) => line.values);
    const lowest = Math.min(...values);
    this.log = figure.querySelector("[name=log]");
    this.log.disabled = lowest <= 0;
    this.log.checked = may_be_log && lowest > 0 && Math.max(...values) > 5 * lowest;
    this.draw();
    this.listen();
  }

  addReadout() {
    this.position = element("div", "dim");
    this.rows = this.lines.map((line, number) => {
      const swatch = element("i", `c${(line.colour ?? number) % 8}`);
      swatch.classList.toggle("thin", this.isThin(line));
      const toggle = element("button", "", line.label);
      toggle.prepend(swatch);
      toggle.ariaPressed = "true";
      toggle.onclick = () => {
        toggle.ariaPressed = String(toggle.ariaPressed !== "true");
        this.plot.setSeries(number + 1, { show: toggle.ariaPressed === "true" });
      };
      const parts = { toggle, value: element("b", ""), detail: element("span", "dim"), best: element("span", "dim") };
      const row = element("div", "");
      row.append(...Object.values(parts));
      return { row, swatch, ...parts };
    });
    this.figure.querySelector(".readout").append(this.position, ...this.rows.map(({ row }) => row));
  }

  // In a comparison a run's lines share a colour, so that of training is told apart by its width.
  isThin(line) {
    return line.colour !== null && line.from_step !== null && this.lines.some((other) => other.from_step === null);
  }

  draw() {
    const isLog = this.log.checked;
    const style = { stroke: themeColour("--dim"), grid: { stroke: themeColour("--rule"), width: 1 }, ticks: { size: 0 } };
    const byStep = this.axis === "steps";
    const x = {
      ...style,
      label: byStep ? "step" : "training time",
      labelSize: 16,
      labelFont: "12px system-ui, sans-serif",
      size: 22,
      space: byStep ? 16 + 7 * formatStep(this.whole[1]).length : 56,
      incrs: byStep ? ROUND_NUMBERS : ROUND_TIMES,
      values: (plot, ticks) => ticks.map(byStep ? formatStep : formatTime),
    };
    const y = {
      ...style,
      space: 24,
      size: (plot, labels) => 10 + 7 * Math.max(3, ...(labels ?? []).map((label) => label.length)),
      values: (plot, ticks) => ticks.map((tick) => formatValue(tick, 6)),
      ...(isLog && { splits: logTicks, filter: (plot, ticks) => ticks }),
    };
    const series = this.lines.map((line, number) => {
      const colour = getComputedStyle(this.rows[number].swatch).color;
      return {
        show: this.rows[number].toggle.ariaPressed === "true",
        stroke: colour,
        width: this.isThin(line) ? 0.7 : 1.8,
        spanGaps: true,
        points: { show: line.values.length <= (line.from_step === null ? MAX_DOTS : 1), size: 5, fill: colour },
      };
    });
    const options = {
      width: this.box.clientWidth,
      height: HEIGHT,
      padding: [10, 28, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, drag: { setScale: false }, bind: { dblclick: () => null } },
      scales: {
        x: { time: false, range: () => this.range },
        y: { distr: isLog ? 3 : 1, range: (plot, low, high) => this.valueRange(low, high) },
      },
      axes: [x, y],
      series: [{}, ...series],
      hooks: {
        setCursor: [({ cursor }) => this.read(cursor.left >= 0 ? this.indexAt(cursor.left) : null)],
        setSelect: [(plot) => this.zoomToSelection(plot)],
        draw: [(plot) => this.drawMarks(plot)],
      },
    };
    this.plot?.destroy();
    this.plot = new uPlot(options, this.data, this.box);
    this.zoom(this.range);
    this.read(null);
  }

  valueRange(low, high) {
    if (!Number.isFinite(low)) return [1, 10]; // no line is shown
    if (this.log.checked) {
      const margin = (high / low) ** 0.05 * 1.001;
      return [low / margin, high * margin];
    }
    const margin = 0.05 * (high - low) || 0.1 * Math.abs(high) || 1;
    return [low - margin, high + margin];
  }

  drawMarks(plot) {
    const { ctx, bbox } = plot;
    const toLeft = (x) => (this.range[0] <= x && x <= this.range[1] ? plot.valToPos(x, "x", true) : NaN);
    ctx.save();
    ctx.lineWidth = 1.5 * devicePixelRatio;
    ctx.strokeStyle = ctx.fillStyle = themeColour("--ink")();
    this.lines.forEach((line, number) => {
      const index = line.steps.indexOf(line.best_step);
      if (index < 0 || !plot.series[number + 1].show) return;
      ctx.beginPath();
      ctx.arc(toLeft(line[this.axis][index]), plot.valToPos(line.values[index], "y", true), 6 * devicePixelRatio, 0, 7);
      ctx.stroke();
    });
    ctx.textAlign = "left";
    ctx.textBaseline = "top";
    ctx.lineWidth = devicePixelRatio;
    ctx.setLineDash([4, 4]);
    for (const [step, label] of this.axis === "steps" ? this.marks : []) {
      ctx.beginPath();
      ctx.moveTo(toLeft(step), bbox.top);
      ctx.lineTo(toLeft(step), bbox.top + bbox.height);
      ctx.stroke();
      ctx.fillText(label, toLeft(step) + 4, bbox.top);
    }
    ctx.restore();
  }

  indexAt(left) {
    return nearestIndex(this.xs, this.plot.posToVal(left, "x"));
  }

  // Shows every line's value at one of the chart's points, or its latest value if `index` is null.
  read(index) {
    this.index = index;
    const x = this.xs[index];
    const where = () => (this.axis === "steps" ? `Step ${formatStep(x)}` : `After ${formatTime(x)} of training`);
    this.position.textContent = index === null ? "Latest" : where();
    this.lines.forEach((line, number) => {
      const [value, detail] = index === null ? (line.latest ?? this.point(line, line.steps.length - 1)) : this.at(line, x);
      const row = this.rows[number];
      row.value.textContent = value === null ? "–" : formatValue(value);
      row.detail.textContent = detail;
      row.best.textContent = line.best_step === null ? "" : `· best at step ${formatStep(line.best_step)}`;
    });
  }

  at(line, x) {
    const xs = line[this.axis];
    if (line.from_step === null) return this.point(line, nearestIndex(xs, x));
    const index = xs.findIndex((end) => end >= x);
    return index < 0 ? [null, `ends at step ${formatStep(line.steps.at(-1))}`] : this.point(line, index);
  }

  point(line, index) {
    const last = line.steps[index];
    const first = line.from_step === null ? last : (line.steps[index - 1] ?? line.from_step) + 1;
    const steps = first < last ? `mean of steps ${formatStep(first)}–${formatStep(last)}` : `at step ${formatStep(last)}`;
    return [line.values[index], steps];
  }

  moveTo(index) {
    index = Math.max(0, Math.min(index, this.xs.length - 1));
    const x = this.xs[index];
    const [low, high] = this.range;
    if (x < low || x > high) this.zoom([x - (high - low) / 2, x + (high - low) / 2]);
    this.plot.setCursor({ left: this.plot.valToPos(x, "x"), top: 0 });
    this.read(index);
  }

  zoom([low, high]) {
    const width = Math.min(high - low, this.whole[1]);
    low = Math.max(0, Math.min(low, this.whole[1] - width));
    if (width < this.whole[1] && this.xs.filter((x) => low <= x && x <= low + width).length < 2) return;
    this.range = [low, low + width];
    this.plot.batch(() => this.plot.setScale("x", { min: low, max: low + width }));
    this.figure.querySelector("[name=out]").disabled = width === this.whole[1];
  }

  zoomBy(factor) {
    const { index, range } = this;
    const width = factor * (range[1] - range[0]);
    // Without a cursor it keeps the right end, where a run's newest steps are.
    const high = index === null ? range[1] : this.xs[index] + width / 2;
    this.zoom([high - width, high]);
    if (index !== null) this.moveTo(index);
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0 }, false);
    if (width > 5) this.zoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  listen() {
    const last = this.xs.length - 1;
    const page = Math.ceil(this.xs.length / 10);
    const move = (by) => this.moveTo((this.index ?? last) + by);
    const keys = {
      ArrowLeft: () => move(-1),
      ArrowRight: () => move(1),
      PageUp: () => move(-page),
      PageDown: () => move(page),
      Home: () => this.moveTo(0),
      End: () => this.moveTo(last),
      "+": () => this.zoomBy(0.5),
      "=": () => this.zoomBy(0.5),
      "-": () => this.zoomBy(2),
      Escape: () => this.zoom(this.whole),
    };
    this.box.onkeydown = (event) => {
      if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key]();
    };
    this.box.onpointerdown = this.box.onpointermove = (event) => {
      if (event.pointerType === "mouse") return; // uPlot follows that itself
      event.preventDefault();
      this.moveTo(this.indexAt(event.clientX - this.plot.over.getBoundingClientRect().left));
    };
    this.box.ondblclick = keys.Escape;
    this.figure.querySelector("[name=in]").onclick = keys["+"];
    this.figure.querySelector("[name=out]").onclick = keys["-"];
    this.log.onchange = () => this.draw();
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
    new ResizeObserver(() => this.plot.setSize({ width: this.box.clientWidth, height: HEIGHT })).observe(this.box);
  }
}

let chartData;
for (const figure of document.querySelectorAll(".chart")) {
  // A chart by training time has the data of the one before it.
  chartData = JSON.parse(figure.querySelector("script")?.textContent ?? "null") ?? chartData;
  new Chart(figure, chartData);
}
