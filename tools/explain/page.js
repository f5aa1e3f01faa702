"use strict";
// Every line carries its origins: the numbers of the program's ops that it came from. A click picks some origins.
// Lines that share one are lit, and those that only share its source line, as another layer's do, are tinted.

const data = JSON.parse(document.getElementById("data").textContent);
const CONTEXT = 2; // unchanged lines on each side of a change
let picked = new Set();
let pickedSources = new Set();

function element(tag, className, text) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  if (text !== undefined) made.textContent = text;
  return made;
}

const isLit = (origins) => origins.some((origin) => picked.has(origin));
const isNear = (origins) => origins.some((origin) => pickedSources.has(data.origins[origin]));

// A pane shows one of several listings. `rowsOf(choice)` gives rows of {number, text, origins, kind}.
class Pane {
  constructor(id, labels, rowsOf) {
    const section = document.getElementById(id);
    this.select = section.querySelector("select");
    this.view = section.querySelector(".lines");
    this.next = section.querySelector(".next");
    this.rowsOf = rowsOf;
    for (const label of labels) this.select.append(element("option", "", label));
    this.select.onchange = () => this.show(this.select.selectedIndex);
    this.next.onclick = () => this.reveal(this.current + 1);
    this.view.onclick = (event) => {
      const row = this.rows.find((each) => each.line === event.target);
      if (row?.origins.length && getSelection().isCollapsed) pick(row.origins, this);
    };
  }

  show(choice) {
    this.select.selectedIndex = choice;
    this.rows = this.select.length ? this.rowsOf(choice) : [{ text: "The program has no source lines.", origins: [] }];
    const all = element("div");
    for (const row of this.rows) {
      row.line = element("div", `line ${row.kind ?? ""} ${row.origins.length ? "linked" : ""}`, row.text);
      row.line.dataset.number = row.number ?? "";
      all.append(row.line);
    }
    this.view.replaceChildren(all);
    this.view.scrollTo(0, 0);
    this.light();
    this.reveal(0);
  }

  light() {
    const lit = [], near = [];
    for (const row of this.rows) {
      if (row.line.classList.toggle("lit", isLit(row.origins))) lit.push(row.line);
      if (row.line.classList.toggle("near", isNear(row.origins))) near.push(row.line);
    }
    this.found = lit.length ? lit : near;
    this.current = -1;
    this.next.textContent = this.found.length ? `${this.found.length} ↓` : "";
    this.next.title = "Go to the next marked line";
  }

  reveal(position) {
    if (!this.found.length) return;
    this.current = position % this.found.length;
    this.view.scrollTop = this.found[this.current].offsetTop - this.view.clientHeight / 3;
  }

  // Moves to the first listing that has a counterpart, unless this one has.
  follow() {
    const choices = [this.select.selectedIndex, ...Array(this.select.length).keys()].filter((choice) => choice >= 0);
    const firstWith = (test) => choices.find((choice) => this.rowsOf(choice).some((row) => test(row.origins)));
    return firstWith(isLit) ?? firstWith(isNear);
  }
}

const numbered = (lines) => lines.map(([text, origins], position) => ({ number: position + 1, text, origins }));

const levels = [];
for (const { edits } of data.levels) {
  const earlier = levels.at(-1) ?? [];
  const pieces = [];
  let position = 0;
  for (const [start, end, added] of edits) {
    pieces.push(earlier.slice(position, start), added);
    position = end;
  }
  levels.push([...pieces, earlier.slice(position)].flat());
}

function diffRows(level) {
  const earlier = levels[level - 1] ?? [];
  const { edits } = data.levels[level];
  if (!edits.length) return [{ text: "This pass changed nothing.", origins: [], kind: "gap" }];
  const rows = [];
  const add = (lines, number, kind) => lines.forEach(([text, origins]) => rows.push({ number, text, origins, kind }));
  let position = 0;
  const keepUpTo = (stop, before, after) => {
    const skipped = stop - position - before - after;
    if (skipped < 2) return add(earlier.slice(position, stop));
    add(earlier.slice(position, position + before));
    rows.push({ text: `… ${skipped} unchanged lines`, origins: [], kind: "gap" });
    add(earlier.slice(stop - after, stop));
  };
  for (const [start, end, added] of edits) {
    keepUpTo(start, rows.length ? CONTEXT : 0, CONTEXT);
    add(earlier.slice(start, end), "−", "removed");
    add(added, "+", "added");
    position = end;
  }
  keepUpTo(earlier.length, CONTEXT, 0);
  return rows;
}

function sourceRows(choice) {
  const lines = data.sources[choice][1];
  return lines.flatMap(([number, text, origins], position) => {
    const gap = position > 0 && lines[position - 1][0] < number - 1;
    return [...(gap ? [{ text: "…", origins: [], kind: "gap" }] : []), { number, text, origins }];
  });
}

const diff = document.getElementById("diff");
const source = new Pane("source", data.sources.map(([file]) => file.split(/[\\/]/).slice(-2).join("/")), sourceRows);
const ir = new Pane(
  "ir",
  data.levels.map(({ name, edits }) => name + (edits.length ? "" : " (no change)")),
  (level) => (diff.checked ? diffRows(level) : numbered(levels[level])),
);
const code = new Pane("code", data.code.map(([name]) => name || "the host"), (choice) => numbered(data.code[choice][1]));
diff.onchange = () => ir.show(ir.select.selectedIndex);

const graph = document.querySelector("#graph .scroll");
const nodes = [...graph.querySelectorAll(".step")];
const codeOf = (step) => data.code.findIndex(([name]) => name === (step.kind === "kernel" ? step.name : ""));

// `from` is what was clicked, which stays where it is.
function pick(origins, from, step = data.steps.find((each) => each.origins.some((one) => origins.includes(one)))) {
  document.querySelector("tr.lit")?.classList.remove("lit");
  picked = new Set(origins);
  pickedSources = new Set(origins.map((origin) => data.origins[origin]).filter(Boolean));
  for (const pane of [source, ir, code]) {
    const shown = pane.select.selectedIndex;
    const wanted = pane === from || pane === ir ? shown : pane === code && step ? codeOf(step) : pane.follow() ?? shown;
    if (wanted !== shown) pane.show(wanted);
    pane.light();
    if (pane !== from) pane.reveal(0);
  }
  const lit = data.steps.map((each) => (from === graph ? each === step : isLit(each.origins)));
  nodes.forEach((node, position) => node.classList.toggle("lit", lit[position]));
  for (const edge of graph.querySelectorAll(".edge")) {
    edge.classList.toggle("lit", lit[edge.dataset.from] || lit[edge.dataset.to]);
  }
  if (from !== graph && step) {
    const top = nodes[data.steps.indexOf(step)].getBoundingClientRect().top - graph.getBoundingClientRect().top;
    graph.scrollTop += top - graph.clientHeight / 3;
  }
}

nodes.forEach((node, position) => {
  node.onclick = () => pick(data.steps[position].origins, graph, data.steps[position]);
  node.onkeydown = (event) => event.key === "Enter" && node.onclick();
});

function pickRow(row) {
  if (row.source) {
    return pick(Object.keys(data.origins).filter((origin) => data.origins[origin] === row.source).map(Number));
  }
  const launches = data.steps.filter((step) => step.kind === "kernel" && step.name === row.kernel);
  pick(launches.flatMap((step) => step.origins), null, launches[0] ?? null);
  code.show(data.code.findIndex(([name]) => name === row.kernel));
}

function showTable({ columns, rows }) {
  const table = element("table");
  const add = (tag, cells) => {
    const line = table.appendChild(element("tr"));
    line.append(...cells.map((text, at) => element(tag, columns[at].startsWith(">") ? "number" : "", text)));
    return line;
  };
  add("th", columns.map((column) => column.replace(">", "")));
  for (const row of rows) {
    const line = add("td", row.cells);
    if (!row.kernel && !row.source) continue;
    line.className = "linked";
    line.onclick = () => {
      pickRow(row);
      line.classList.add("lit");
    };
  }
  document.getElementById("table").replaceChildren(rows.length ? table : element("p", "", "None."));
}

const tabs = data.tables.map((table) => {
  const tab = element("button", "", `${table.title} (${table.rows.length})`);
  tab.setAttribute("role", "tab");
  tab.onclick = () => {
    for (const other of tabs) other.setAttribute("aria-selected", other === tab);
    showTable(table);
  };
  return tab;
});
document.getElementById("tabs").append(...tabs);
tabs[0].onclick();
for (const pane of [source, ir, code]) pane.show(0);
