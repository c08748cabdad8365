// The graph, left to right. Of a large one, it draws the tasks around the selected one.

const MOST_NODES = 32, MOST_NEIGHBOURS = 8, MOST_STEPS = 4;
const NODE = { width: 132, height: 24, across: 160, down: 32 };

// The ends of these edges, a few at most, those on the critical path first.
function someEnds(edges, ends) {
  const all = [...new Set(Array.from(edges, (edge) => ends[edge]))];
  const ordered = [...all.filter((task) => critical.has[task]), ...all.filter((task) => !critical.has[task])];
  return ordered.slice(0, MOST_NEIGHBOURS);
}

function tasksToDraw() {
  if (taskCount <= MOST_NODES) return [...Array(taskCount).keys()];
  const chosen = new Map([[selected, 0]]);
  for (const [task, steps] of chosen) { // a map's loop also visits what is added meanwhile
    if (steps === MOST_STEPS) break;
    if (steps && edgesInto(task).length + edgesFrom(task).length > 24) continue; // a hub leads everywhere
    for (const other of [...someEnds(edgesInto(task), run.edgeFrom), ...someEnds(edgesFrom(task), run.edgeTo)]) {
      if (chosen.size < MOST_NODES && !chosen.has(other)) chosen.set(other, steps + 1);
    }
  }
  return [...chosen.keys()].sort((a, b) => a - b);
}

// A task stands right of its producers, and then as near to its consumers as it can.
function layOut(tasks) {
  const nodes = new Map(tasks.map((task) => [task, { column: 0, producers: new Map(), consumers: [] }]));
  for (const [task, node] of nodes) {
    for (const edge of edgesInto(task)) {
      const producer = nodes.get(run.edgeFrom[edge]);
      if (!producer || node.producers.has(producer)) continue;
      node.producers.set(producer, edge);
      producer.consumers.push(node);
      node.column = Math.max(node.column, producer.column + 1);
    }
  }
  for (const node of [...nodes.values()].reverse()) {
    if (node.consumers.length) node.column = Math.min(...node.consumers.map((next) => next.column)) - 1;
  }
  // From the right, so that a chain which feeds a task lies in one row.
  const taken = new Set();
  for (const node of [...nodes.values()].sort((a, b) => b.column - a.column)) {
    const rows = node.consumers.filter((next) => next.column === node.column + 1).map((next) => next.row);
    node.row = rows.length ? Math.min(...rows) : 0;
    while (taken.has(`${node.column} ${node.row}`)) node.row++;
    taken.add(`${node.column} ${node.row}`);
    node.x = 3 + node.column * NODE.across;
    node.y = 18 + node.row * NODE.down;
  }
  return nodes;
}

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(byId("graph").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function edgeShape(from, to, edge) {
  const [x1, y1, x2, y2] = [from.x + NODE.width, from.y + NODE.height / 2, to.x, to.y + NODE.height / 2];
  // An edge that skips a column runs between the rows, where no task hides it.
  const gap = NODE.across - NODE.width, between = y1 - NODE.down / 2;
  const way = to.column - from.column > 1
    ? `C${x1 + gap / 2} ${y1} ${x1 + gap / 2} ${between} ${x1 + gap} ${between} H${x2 - gap} C${x2 - gap / 2} ${between}`
    : `C${x1 + gap / 2} ${y1}`;
  const isCritical = critical.has[run.edgeTo[edge]] && critical.before[run.edgeTo[edge]] === run.edgeFrom[edge];
  const isOwn = run.edgeFrom[edge] === selected || run.edgeTo[edge] === selected;
  const kind = run.kinds[run.edgeKind[edge]];
  return shape("path", {
    d: `M${x1} ${y1} ${way} ${x2 - gap / 2} ${y2} ${x2} ${y2} m-5 -3 l5 3 l-5 3`,
    class: `${isCritical ? "critical" : isOwn ? "own" : ""} ${kind === "read-after-write" ? "" : "not-data"}`,
  }, shape("title", {}, kind));
}

function nodeShape(task, node) {
  const label = labelOf(task), state = stateOf(task);
  const made = shape("g", { transform: `translate(${node.x} ${node.y})` },
    shape("title", {}, `${label}\n${state} · ${siteOf(task).place}`),
    shape("rect", {
      width: NODE.width, height: NODE.height, rx: 4, fill: colourOf(task),
      class: task === selected ? "selected" : critical.has[task] ? "critical" : "",
    }),
    shape("text", { x: 5, y: 16 }, label.length > 19 ? `${label.slice(0, 18)}…` : label));
  made.onclick = () => select(task);
  return made;
}

function drawGraph() {
  const nodes = layOut(tasksToDraw()), svg = byId("graph"), frame = byId("graph-frame");
  svg.replaceChildren();
  for (const node of nodes.values()) {
    for (const [producer, edge] of node.producers) svg.append(edgeShape(producer, node, edge));
  }
  for (const [task, node] of nodes) svg.append(nodeShape(task, node));
  svg.setAttribute("width", largest([...nodes.values()].map((node) => node.x)) + NODE.width + 3);
  svg.setAttribute("height", largest([...nodes.values()].map((node) => node.y)) + NODE.height + 3);
  const scope = nodes.size < taskCount ? `${count(nodes.size, "task")} around #${selected}; click one to move on` : "all tasks";
  byId("graph-scope").textContent = `${scope} · solid: read-after-write, dashed: other order, orange: critical path`;
  const node = nodes.get(selected);
  if (node) frame.scrollTo(node.x + (NODE.width - frame.clientWidth) / 2, node.y - frame.clientHeight / 2);
}

function showCriticalPath() {
  const { tasks, time } = critical, times = new Map();
  for (const task of tasks) times.set(run.taskName[task], (times.get(run.taskName[task]) ?? 0) + durationOf(task));
  const shares = [...times].filter(([, t]) => t > time / 200).sort((a, b) => b[1] - a[1]).slice(0, 4)
    .map(([name, t]) => `${run.names[name]} ${Math.round((100 * t) / time)}%`);
  byId("critical").append(
    element("b", "Critical path: "),
    `${count(tasks.length, "task")} that ran for ${formatTime(time)}${shares.length ? ` (${shares.join(", ")})` : ""}, from `,
    taskLink(tasks[0]), " to ", taskLink(tasks.at(-1)), ".");
}
