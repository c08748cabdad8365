// The lanes, and below them ring and heap use, on one canvas with one time axis.

const canvas = byId("timeline");
const GUTTER = 92, AXIS = 20, CHART = 38;
const LANE = run.lanes.length > 24 ? 11 : 22;
const laneTop = (lane) => AXIS + (lane + 1) * LANE; // the host's is -1
const chartsTop = laneTop(run.lanes.length) + 6;
const largest = (times) => times.reduce((a, b) => Math.max(a, b), 0);
const view = { from: 0, to: 1 };

const plotWidth = () => canvas.clientWidth - GUTTER;
const xOf = (time, width) => GUTTER + ((time - view.from) / (view.to - view.from)) * width;
const timeAt = (x) => view.from + ((x - GUTTER) / plotWidth()) * (view.to - view.from);

function showTimes(from, to) {
  const span = Math.min(Math.max(to - from, 200), 2 * run.span);
  view.from = Math.min(Math.max((from + to - span) / 2, -span / 2), run.span - span / 2);
  view.to = view.from + span;
  drawTimeline();
}

function zoom(factor, time = (view.from + view.to) / 2) {
  showTimes(time - (time - view.from) * factor, time + (view.to - time) * factor);
}

// Starting the device and compiling take far longer than a small run's tasks, so it opens on those.
function showBusyTimes() {
  if (!run.runTask.length) return showTimes(0, run.span);
  const starts = run.runStartTime.toSorted(), to = largest(run.runEndTime);
  let from = starts[0];
  for (let n = 1; n < Math.min(starts.length / 5, 100); n++) {
    if (starts[n] - starts[n - 1] > (to - starts[n]) / 5) from = starts[n]; // as after a compile
  }
  showTimes(from - (to - from) * 0.02, to + (to - from) * 0.02);
}

function zoomToTask(task) {
  const margin = 6 * Math.max(run.endTime[task] - run.startTime[task], 500);
  showTimes(run.startTime[task] - margin, run.endTime[task] + margin);
}

function revealOnTimeline(task) {
  const middle = (run.startTime[task] + run.endTime[task]) / 2, half = (view.to - view.from) / 2;
  const hidden = run.endTime[task] < view.from || run.startTime[task] > view.to;
  if (hidden && run.taskRan[task]) showTimes(middle - half, middle + half);
  else drawTimeline();
}

function drawTimeline() {
  const height = chartsTop + CHART * run.series.length, scale = devicePixelRatio, width = plotWidth();
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * scale;
  canvas.height = height * scale;
  const pen = canvas.getContext("2d");
  pen.scale(scale, scale);
  pen.font = `${Math.min(LANE - 1, 11)}px system-ui, sans-serif`;
  pen.textBaseline = "middle";
  pen.fillStyle = "#5b6472";
  ["host", ...run.lanes].forEach((name, n) => pen.fillText(name, 0, laneTop(n - 1) + LANE / 2));
  run.series.forEach((series, n) => pen.fillText(series.name, 0, chartsTop + (n + 0.5) * CHART));
  pen.rect(GUTTER, 0, width, height);
  pen.clip();
  drawAxis(pen, width, height);
  drawHost(pen, width);
  run.lanes.forEach((_, lane) => drawLane(pen, width, lane));
  run.series.forEach((series, n) => drawSeries(pen, width, series, chartsTop + n * CHART));
  if (selected >= 0) drawSelection(pen, width);
}

function drawAxis(pen, width, height) {
  const least = ((view.to - view.from) * 110) / width, power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].find((n) => n * power >= least) * power;
  const digits = Math.max(3, Math.ceil(Math.log10(view.to / step)) + 1);
  for (let time = Math.ceil(Math.max(view.from, 0) / step) * step; time < view.to; time += step) {
    pen.fillStyle = "#e9ecf2";
    pen.fillRect(xOf(time, width), 0, 1, height);
    pen.fillStyle = "#5b6472";
    pen.fillText(formatTime(time, digits), xOf(time, width) + 4, AXIS / 2);
  }
}

// Returns the left edge and width, cut to the canvas, in whole pixels.
function extent(from, to, width) {
  const left = Math.round(Math.max(xOf(from, width), GUTTER - 4));
  return [left, Math.max(Math.round(Math.min(xOf(to, width), GUTTER + width + 4)) - left, 1)];
}

function drawBar(pen, left, size, lane, colour, label) {
  pen.fillStyle = colour;
  pen.fillRect(left, laneTop(lane) + 1, size > 4 ? size - 1 : size, LANE - 3);
  if (size > 24 && pen.measureText(label).width < size - 8) {
    pen.fillStyle = "#1b2029";
    pen.fillText(label, Math.max(left, GUTTER) + 3, laneTop(lane) + LANE / 2 - 1);
  }
}

function drawHost(pen, width) {
  const visible = (from, to) => to >= view.from && from <= view.to;
  for (let n = 0; n < run.waitTime.length; n += 2) {
    const from = run.waitTime[n], to = run.waitTime[n + 1];
    if (visible(from, to)) drawBar(pen, ...extent(from, to, width), -1, "#d8dce3", "wait");
  }
  for (const task of run.hostTasks) {
    const from = run.startTime[task], to = run.endTime[task];
    if (visible(from, to)) drawBar(pen, ...extent(from, to, width), -1, "#d8dce3", labelOf(task));
  }
  pen.fillStyle = "#5b6472";
  let lastX = -1;
  for (const time of run.submitTime) {
    const x = Math.floor(xOf(time, width));
    if (x !== lastX && visible(time, time)) pen.fillRect((lastX = x), laneTop(0) - 6, 1, 4);
  }
}

// Of the runs that fall within one pixel only the first is drawn, so the cost follows the width.
function drawLane(pen, width, lane) {
  let covered = -Infinity, criticalCovered = -Infinity;
  for (const row of runsInLane(lane)) {
    if (run.runEndTime[row] < view.from) continue;
    if (run.runStartTime[row] > view.to) break;
    const task = run.runTask[row], [left, size] = extent(run.runStartTime[row], run.runEndTime[row], width);
    const failed = stateOf(task) === "failed";
    if (left + size > covered || size > 1 || failed) {
      drawBar(pen, left, failed ? Math.max(size, 3) : size, lane, colourOf(task), size > 24 ? labelOf(task) : "");
      covered = left + (failed ? Math.max(size, 3) : size);
    }
    if (critical.has[task] && left + size > criticalCovered) {
      pen.fillStyle = "#d9480f";
      pen.fillRect(left, laneTop(lane + 1) - 3, size, 2);
      criticalCovered = left + size;
    }
  }
}

const formatAmount = (series, value) => (series.unit === "bytes" ? formatBytes(value) : count(value, "task"));

function drawSeries(pen, width, series, top) {
  const peak = largest(series.values), bottom = top + CHART - 3;
  pen.fillStyle = "#d3e0f6";
  series.times.forEach((time, n) => {
    const end = series.times[n + 1] ?? run.span, height = ((CHART - 8) * series.values[n]) / (peak || 1);
    if (end < view.from || time > view.to) return;
    const [left, size] = extent(time, end, width);
    pen.fillRect(left, bottom - height, size, height);
  });
  pen.fillStyle = "#a3abb8";
  pen.fillRect(GUTTER, bottom, width, 1);
  pen.fillStyle = "#1b2029";
  const text = `peak ${formatAmount(series, peak)} of ${formatAmount(series, series.capacity)}`;
  pen.fillText(text, GUTTER + 4, top + 12);
}

function drawSelection(pen, width) {
  const middleOf = (task) => laneTop(run.runLane[runsOfTask(task)[0]]) + LANE / 2;
  pen.strokeStyle = "#000";
  for (const edge of run.taskRan[selected] ? edgesInto(selected).subarray(-50) : []) {
    const producer = run.edgeFrom[edge];
    if (!run.taskRan[producer]) continue;
    pen.beginPath();
    pen.moveTo(xOf(run.endTime[producer], width), middleOf(producer));
    pen.lineTo(xOf(run.startTime[selected], width), middleOf(selected));
    pen.stroke();
  }
  pen.lineWidth = 2;
  for (const row of runsOfTask(selected).subarray(0, 500)) {
    const [left, size] = extent(run.runStartTime[row], run.runEndTime[row], width);
    pen.strokeRect(left - 1, laneTop(run.runLane[row]), Math.max(size, 3) + 2, LANE - 1);
  }
}

// The task nearest to the pointer, if it is within a few pixels, or -1.
function taskAt(event) {
  const lane = Math.floor((event.offsetY - AXIS) / LANE) - 1, time = timeAt(event.offsetX);
  let best = -1, distance = timeAt(event.offsetX + 4) - time;
  const consider = (task, from, to) => {
    const away = Math.max(from - time, time - to, 0);
    if (away < distance) [best, distance] = [task, away];
  };
  if (lane === -1) run.hostTasks.forEach((task) => consider(task, run.startTime[task], run.endTime[task]));
  if (lane >= 0 && lane < run.lanes.length) {
    runsInLane(lane).forEach((row) => consider(run.runTask[row], run.runStartTime[row], run.runEndTime[row]));
  }
  return best;
}

function tooltipAt(event) {
  const series = run.series[Math.floor((event.offsetY - chartsTop) / CHART)], task = taskAt(event);
  if (task >= 0) return `${labelOf(task)}\n${formatTime(run.endTime[task] - run.startTime[task])} · ${siteOf(task).place}`;
  if (!series) return "";
  const time = timeAt(event.offsetX);
  return `${series.name}: ${formatAmount(series, series.values[series.times.findLastIndex((t) => t <= time)] ?? 0)}`;
}

let drag = null;
canvas.onpointerdown = (event) => {
  drag = { x: event.offsetX, time: timeAt(event.offsetX), moved: false };
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  const tooltip = byId("tooltip");
  tooltip.textContent = drag || event.offsetX < GUTTER ? "" : tooltipAt(event);
  tooltip.hidden = !tooltip.textContent;
  Object.assign(tooltip.style, { left: `${event.clientX + 12}px`, top: `${event.clientY + 14}px` });
  if (drag && (drag.moved ||= Math.abs(event.offsetX - drag.x) > 3)) {
    const shift = drag.time - timeAt(event.offsetX);
    showTimes(view.from + shift, view.to + shift);
  }
};
canvas.onpointerup = (event) => {
  const task = drag && !drag.moved ? taskAt(event) : -1;
  drag = null;
  if (task >= 0) select(task);
};
canvas.onpointercancel = () => (drag = null);
canvas.onpointerleave = () => (byId("tooltip").hidden = true);
canvas.ondblclick = (event) => zoom(event.shiftKey ? 4 : 0.25, timeAt(event.offsetX));
canvas.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoom(Math.exp(event.deltaY / 200), timeAt(event.offsetX));
}, { passive: false });
byId("zoom-in").onclick = () => zoom(0.4);
byId("zoom-out").onclick = () => zoom(2.5);
byId("zoom-all").onclick = () => showTimes(0, run.span);
byId("zoom-task").onclick = () => selected >= 0 && zoomToTask(selected);
addEventListener("resize", drawTimeline);
