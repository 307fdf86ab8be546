// Shows what the server has ready. Names and samples only ever become text nodes.
"use strict";

const LOOK_MS = 2000;
const PATIENCE_MS = 15000;
const AXIS_PIXELS = 55;
const DAY_AND_TIME = { weekday: "short", day: "numeric", month: "short", hour: "numeric", minute: "2-digit" };
// With `ast`, Vega interprets its expressions, so the page can forbid eval. Its menu would link to an outside host.
const EMBEDDING = { ast: true, actions: false, renderer: "svg", mode: "vega-lite", logLevel: 1 };

const byId = (id) => document.getElementById(id);
let shownHistory, heardAt, chart, drawn;
let drawing = Promise.resolve();

function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

// Backticks mark a command. A line may break between its words, and not at the hyphen of a flag.
function withCommands(text) {
  const command = (part) => element("code", ...part.split(/( )/).map((word) => word.trim() ? element("span", word) : word));
  return text.split("`").map((part, index) => (index % 2 ? command(part) : part));
}

function say(id, text) {
  if (byId(id).dataset.text !== text) byId(id).replaceChildren(...withCommands(text));
  byId(id).dataset.text = text;
  byId(id).hidden = !text;
}

function fill(id, children, part = id) {
  byId(id).replaceChildren(...children);
  byId(part).hidden = !children.length;
}

function memberRow(cells) {
  const row = element("tr", ...cells.map((cell) => element("td", cell)));
  row.dataset.state = cells[1];
  return row;
}

function sample({ prompt, text }) {
  const goesOn = !prompt || /^[\s.,;:]/.test(text); // or else it is an answer, which starts its own line
  return element("p", element("b", prompt), goesOn ? "" : "\n", text);
}

function figure([name, value], end) {
  if (name === end.name) value = new Date(1000 * end.at).toLocaleString([], DAY_AND_TIME);
  return element("div", element("dt", name), element("dd", value));
}

function showNow(now) {
  document.title = `${now.headline} · ${now.position || "eftdist"}`;
  document.body.dataset.health = now.health;
  for (const id of ["headline", "cause", "advice", "notice", "position"]) say(id, now[id]);
  byId("progress").hidden = now.progress === null;
  byId("progress").firstChild.style.width = `${100 * now.progress}%`;
  fill("figures", now.figures.map((each) => figure(each, now.end)));
  fill("members", now.members.map(memberRow), "members-part");
  fill("stages", now.stages.map((line) => element("p", line)), "stages-part");
}

function showHistory(history) {
  fill("samples", history.samples.map(sample), "samples-part");
  say("caption", history.caption);
  chart = history.chart;
  byId("chart-part").hidden = !chart;
  redraw();
}

async function draw() {
  if (!chart || !window.vegaEmbed) return;
  const rows = chart.concat[0].data.values;
  const spec = structuredClone(chart);
  const panel = spec.concat[0];
  panel.width = byId("chart").clientWidth - AXIS_PIXELS;
  panel.data = { name: "curves" };
  const layout = JSON.stringify(spec);
  if (drawn?.layout !== layout) {
    drawn?.result.finalize();
    spec.datasets = { curves: structuredClone(rows) }; // Vega marks the rows that it is given
    drawn = { layout, rows, result: await vegaEmbed("#chart", spec, EMBEDDING) };
  } else if (drawn.rows !== rows) {
    drawn.rows = rows;
    await drawn.result.view.data("curves", structuredClone(rows)).runAsync(); // which keeps the legend's choices
  }
}

function redraw() {
  drawing = drawing.then(draw).catch(console.error);
}

async function get(name) {
  const response = await fetch(name, { signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(response.statusText, { cause: response.status });
  return response.json();
}

async function look() {
  try {
    const now = await get("now.json");
    say("alert", now.alert);
    if (now.headline) {
      showNow(now);
      heardAt = new Date();
      if (now.history !== shownHistory) showHistory(await get("history.json"));
      shownHistory = now.history;
    }
  } catch (error) {
    const trouble = error.cause === 403 ? "This link no longer works." : "Out of touch with the machine that serves this page.";
    say("alert", trouble + (heardAt ? ` What you see is from ${heardAt.toLocaleString([], DAY_AND_TIME)}.` : ""));
  }
  if (!byId("alert").hidden) document.title = "Out of touch · eftdist";
  setTimeout(look, LOOK_MS);
}

// The chart's library is large, so the words do not wait for it. A script's load event can only be captured.
document.addEventListener("load", (event) => event.target.id === "vega" && redraw(), true);
new ResizeObserver(redraw).observe(byId("chart"));
look();
