// The run's data, and what is worked out from it. Every name reaches the page as a text node.
"use strict";

const byId = (id) => document.getElementById(id);
const run = JSON.parse(byId("texts").textContent);
for (const script of document.querySelectorAll("script[data-column]")) {
  const text = atob(script.textContent);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const Column = { i1: Int8Array, i2: Int16Array, i4: Int32Array, f8: Float64Array }[script.dataset.kind];
  run[script.dataset.column] = new Column(bytes.buffer);
}
const taskCount = run.taskName.length;
const stateOf = (task) => run.states[run.taskState[task]];
const siteOf = (task) => run.sites[run.taskSite[task]];
const regionText = (region) => run.regions.slice(run.regionStart[region], run.regionStart[region + 1]);
const labelOf = (task) => `#${task} ${run.names[run.taskName[task]]}`;
const durationOf = (task) => (run.taskRan[task] ? run.endTime[task] - run.startTime[task] : 0);

const PALETTE = ["#7fa8ec", "#6cc5a1", "#e8c15a", "#b79be6", "#6fcbdc", "#e79bc0", "#a9c46c", "#b3a394"];
const FAILED = "#f0566d";
const colourOfName = (name) => PALETTE[name % PALETTE.length];
function colourOf(task) {
  if (stateOf(task) === "failed") return FAILED;
  return run.taskRan[task] ? colourOfName(run.taskName[task]) : "#e9ecf2";
}

// Returns a function from a key to the rows that have it, in order.
function indexBy(keys, keyCount) {
  const starts = new Int32Array(keyCount + 1);
  for (const key of keys) starts[key + 1]++;
  for (let key = 0; key < keyCount; key++) starts[key + 1] += starts[key];
  const next = starts.slice();
  const rows = new Int32Array(keys.length);
  keys.forEach((key, row) => (rows[next[key]++] = row));
  return (key) => rows.subarray(starts[key], starts[key + 1]);
}
const edgesInto = indexBy(run.edgeTo, taskCount);
const edgesFrom = indexBy(run.edgeFrom, taskCount);
const runsOfTask = indexBy(run.runTask, taskCount);
const runsInLane = indexBy(run.runLane, run.lanes.length);

// The chain of dependencies whose tasks took longest to run. Edges lead to higher ids.
const critical = { tasks: [], time: 0, has: new Uint8Array(taskCount), before: new Int32Array(taskCount) };
{
  const length = new Float64Array(taskCount);
  let last = -1;
  for (let task = 0; task < taskCount; task++) {
    let best = -1;
    for (const edge of edgesInto(task)) {
      if (best < 0 || length[run.edgeFrom[edge]] >= length[best]) best = run.edgeFrom[edge];
    }
    critical.before[task] = best;
    length[task] = (best < 0 ? 0 : length[best]) + durationOf(task);
    if (last < 0 || length[task] > length[last]) last = task;
  }
  critical.time = last < 0 ? 0 : length[last];
  for (let task = last; task >= 0; task = critical.before[task]) {
    critical.has[task] = 1;
    critical.tasks.push(task);
  }
  critical.tasks.reverse();
}

const count = (number, noun, plural = `${noun}s`) =>
  `${number.toLocaleString("en")} ${number === 1 ? noun : plural}`;

function formatTime(ns, digits = 3) {
  const [unit, name] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([u]) => Math.abs(ns) >= u) ?? [1, "ns"];
  return `${Number((ns / unit).toPrecision(digits))} ${name}`;
}

function formatBytes(bytes) {
  const [unit, name] = [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [1024, "KiB"]].find(([u]) => bytes >= u) ?? [1, "bytes"];
  return `${Number((bytes / unit).toPrecision(4))} ${name}`;
}

// `element("span.tag", "text")`
function element(description, ...children) {
  const [tag, ...classes] = description.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.filter(Boolean));
  return made;
}

// Messages put code between backticks.
const prose = (text) => element("span", ...text.split("`").map((part, n) => (n % 2 ? element("code", part) : part)));

function link(text, action) {
  const button = element("button.link", text);
  button.onclick = action;
  return button;
}

let selected = -1;
function select(task) {
  selected = task;
  revealOnTimeline(task);
  drawGraph();
  showDetails();
}
const taskLink = (task) => link(labelOf(task), () => select(task));
