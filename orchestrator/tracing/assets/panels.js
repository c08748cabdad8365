// The text of the page: search, the selected task, errors, missed dependencies and memory maps.

const LISTED = 40;

function search(query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean), found = [];
  // Each word is tried once on each name, line and state, instead of on each task.
  const tests = words.map((word) => {
    if (/^#?\d+$/.test(word)) return (task, id = Number(word.replace("#", ""))) => task === id;
    const hits = (texts) => texts.map((text) => text.toLowerCase().includes(word));
    const [names, states] = [hits(run.names), hits(run.states)];
    const sites = run.sites.map(({ place }) =>
      /:\d+$/.test(word) ? place.toLowerCase().endsWith(word) : place.toLowerCase().includes(word));
    return (task) => names[run.taskName[task]] || sites[run.taskSite[task]] || states[run.taskState[task]];
  });
  for (let task = 0; words.length && task < taskCount; task++) {
    if (tests.every((test) => test(task))) found.push(task);
  }
  return found;
}

// Lists a few, and more at each click.
function listInto(parent, items, draw, first = 0) {
  parent.append(...items.slice(first, first + LISTED).map(draw));
  const left = items.length - first - LISTED;
  if (left <= 0) return parent;
  const more = link(`${left.toLocaleString("en")} more…`, () => {
    more.remove();
    listInto(parent, items, draw, first + LISTED);
  });
  parent.append(more);
  return parent;
}

byId("search").oninput = ({ target }) => {
  const found = search(target.value), results = byId("results");
  results.replaceChildren(target.value.trim() && element("p.muted", `${count(found.length, "task")} found`));
  listInto(results, found, (task) => link(`${labelOf(task)} · ${siteOf(task).place}`, () => select(task)));
  if (found.length) select(found[0]);
};

const argumentName = (argument) => run.argumentNames[run.argumentName[argument]];
const verbOf = (argument) => ["", "reads", "writes", "updates"][run.argumentAccess[argument] & 3];

function tensorText(argument, region) {
  const tensor = run.argumentTensor[argument], { type, site } = run.tensors[run.tensorDescription[tensor]];
  const text = element("div.muted", `${regionText(region)} of tensor ${tensor}, ${type} from ${site.place}`);
  text.title = site.text;
  return text;
}

function reasonOf(edge) {
  const kind = run.kinds[run.edgeKind[edge]];
  const [earlier, later] = [run.edgeFromArgument[edge], run.edgeToArgument[edge]];
  if (kind === "after") return element("div", "named in after=");
  if (kind === "replay") return element("div", "a replay is ordered as one task");
  const use = (task, argument) => `#${task} ${verbOf(argument)} ${argumentName(argument)}`;
  return element("div", `${kind}: ${use(run.edgeFrom[edge], earlier)}, ${use(run.edgeTo[edge], later)}`,
    tensorText(later, run.edgeRegion[edge]));
}

const stateTag = (task) => element(stateOf(task) === "failed" ? "span.tag.failed" : "span.tag", stateOf(task));

function neighbours(title, edges, ends, newestFirst) {
  const byTask = new Map();
  for (const edge of edges) byTask.get(ends[edge])?.push(edge) ?? byTask.set(ends[edge], [edge]);
  const tasks = [...byTask.keys()];
  if (newestFirst) tasks.sort((a, b) => run.endTime[b] - run.endTime[a]);
  const draw = (task) => element("div.edge", taskLink(task),
    stateOf(task) !== "finished" ? stateTag(task)
      : newestFirst && tasks.length > 1 && task === tasks[0] && element("span.tag", "ended last"),
    ...byTask.get(task).map(reasonOf));
  return listInto(element("div", element("h3", title(tasks.length))), tasks, draw);
}

function timingOf(task) {
  if (!run.taskRan[task]) return `Submitted at ${formatTime(run.submitTime[task], 6)}. It used no core.`;
  let ready = run.submitTime[task];
  for (const edge of edgesInto(task)) ready = Math.max(ready, run.endTime[run.edgeFrom[edge]]);
  ready = Math.min(ready, run.startTime[task]);
  const lanes = [...new Set(Array.from(runsOfTask(task), (row) => run.lanes[run.runLane[row]]))];
  const blocks = run.taskBlocks[task] > 1 ? `, as ${count(run.taskBlocks[task], "block")}` : "";
  return `After its submit it waited ${formatTime(ready - run.submitTime[task])} for other tasks and ` +
    `${formatTime(run.startTime[task] - ready)} for a core, then ran for ${formatTime(durationOf(task))} on ` +
    `${lanes.length > 4 ? count(lanes.length, "core") : lanes.join(", ")}${blocks}.`;
}

function showDetails() {
  const task = selected, site = siteOf(task), replay = run.taskReplay[task], tensors = [];
  for (let argument = run.firstArgument[task]; argument < run.firstArgument[task + 1]; argument++) {
    tensors.push(element("div.edge", `${verbOf(argument)} ${argumentName(argument)}`,
      tensorText(argument, run.argumentRegion[argument])));
  }
  byId("details").replaceChildren(element("div",
    element("h2", element("span", labelOf(task), stateTag(task),
      critical.has[task] && element("span.tag.critical", "critical path"))),
    element("div.muted", `submitted at ${site.place}`, ...(replay < 0 ? [] : [", in ", taskLink(replay)])),
    site.text && element("code", site.text),
    element("p", timingOf(task)),
    neighbours((n) => `Waited for ${n ? count(n, "task") : "no task"}`, edgesInto(task), run.edgeFrom, true),
    neighbours((n) => `Awaited by ${n ? count(n, "task") : "no task"}`, edgesFrom(task), run.edgeTo, false),
    tensors.length && element("h3", "Tensors"), ...tensors));
}

function problemPanel({ message, task, excerpts }) {
  const excerpt = ({ label, first, line, lines }) => element("div", element("div.muted", label),
    element("pre.excerpt", ...lines.map((text, n) =>
      element(first + n === line ? "mark" : "div", `${String(first + n).padStart(4)}  ${text}`))));
  return element("section.problem",
    element("div", task >= 0 && element("h2", taskLink(task)), element("pre", message)),
    excerpts.length && element("div", ...excerpts.map(excerpt)));
}

const missedCount = run.missed.reduce((sum, group) => sum + group.edges, 0);
const missedText = `simpler would miss ${count(missedCount, "dependency", "dependencies")}`;

function showMissed() {
  const line = ({ place, text }, task) =>
    element("td", link(place, () => select(task)), element("div", element("code", text)));
  const row = (group) => element("tr",
    element("td", `${group.edges.toLocaleString("en")} ${group.kind}`),
    line(group.earlier, group.example[0]), line(group.later, group.example[1]),
    element("td", prose(group.cause), element("div", element("b", prose(group.remedy)))));
  const head = element("tr", ...["Edges", "Earlier", "Later", "Why, and what to add"].map((text) => element("th", text)));
  byId("missed").append(element("h2", missedText),
    run.missed.length ? listInto(element("table", head), run.missed, row) : "It orders these tasks as Ringside does.");
}

function kernelPanel({ name, place, tasks, memories }, number) {
  const used = ({ occupants }) => largest(occupants.map(([address, size]) => address + size));
  const usage = (map) => `${map.memory} ${formatBytes(used(map))} of ${formatBytes(map.capacity)}`;
  const panel = element("details", element("summary", element("b", name),
    element("span.muted", ` ${[place, count(tasks, "task"), ...memories.map(usage)].join(" · ")}`)));
  panel.open = number < 6;
  for (const map of memories.filter(used)) {
    const memory = map.kernel === name ? map.memory : `${map.memory} of ${map.kernel}`;
    for (const [address, size, label] of map.occupants) {
      const bar = element("div");
      bar.style.left = `${(100 * address) / map.capacity}%`;
      bar.style.width = `${(100 * size) / map.capacity}%`;
      panel.append(element("div.occupant", element("div.track", bar),
        prose(`${memory} 0x${address.toString(16).padStart(5, "0")} · ${formatBytes(size)} · ${label}`)));
    }
  }
  return panel;
}

function showLegend() {
  const entry = (colour, text, height = 10) => {
    const swatch = element("span.swatch");
    Object.assign(swatch.style, { background: colour, height: `${height}px` });
    return element("span", swatch, text);
  };
  const names = [...new Set(Array.from(run.runTask, (task) => run.taskName[task]))].sort((a, b) => a - b);
  byId("legend").append(...names.slice(0, 16).map((name) => entry(colourOfName(name), run.names[name])),
    entry(FAILED, "failed"), entry("#d9480f", "critical path", 3), entry("#5b6472", "submits", 3));
}

document.title = `Ringside trace: ${run.title}`;
const kernelTasks = run.kernels.reduce((sum, kernel) => sum + kernel.tasks, 0);
byId("summary").textContent = [run.title, count(kernelTasks, "kernel task"), count(run.edgeTo.length, "edge"),
  run.problems.length ? "ended with errors" : "no errors", ""].join(" · ");
byId("summary").append(Object.assign(element("a", missedText), { href: "#missed" }));
for (const [rank, page] of run.pages.length > 1 ? run.pages.entries() : []) {
  byId("ranks").append(Object.assign(element("a", `rank ${rank}`), { href: page }));
}
byId("notices").append(...run.dropped.map((note) => element("section.dropped", note)),
  ...run.problems.slice(0, 2).map(problemPanel));
if (run.problems.length > 2) {
  byId("notices").append(element("section", element("details",
    element("summary", `${run.problems.length - 2} more`), ...run.problems.slice(2).map(problemPanel))));
}
showLegend();
showMissed();
listInto(byId("kernels"), run.kernels, kernelPanel);
showBusyTimes();
if (taskCount) {
  showCriticalPath();
  select(run.problems.find(({ task }) => task >= 0)?.task ?? critical.tasks[critical.tasks.length >> 1]);
} else {
  byId("details").append(element("p", "No task was submitted."));
}
