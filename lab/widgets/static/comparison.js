// A row for each way to divide a step and, below them, the timeline and the Python of the one that
// is chosen. The planner and the comparison of strategies both use it.

import { arrowsAmong, explain, html, legend, note, panel, svg } from "./dom.js";
import { Replay } from "./replay.js";
import { bytes, seconds } from "./scales.js";
import { codePanel } from "./spread.js";
import { timelinePanel } from "./timeline.js";

const totalOf = (sizes = []) => sizes.reduce((a, b) => a + b, 0);

export function comparisonPanel({ title, comparison }, _, send) {
  const { rows, selected, stepName } = comparison;
  const alerts = comparison.alerts.map((words) =>
    html("pre", { class: "cl-error", role: "alert" }, words),
  );
  const below = html("div", { class: "cl-panels" });

  function show(row) {
    const timeline = row.timeline && timelinePanel(row, new Replay(row));
    const name = row.detail ? `${row.name} (${row.detail})` : row.name;
    if (timeline) timeline.firstChild.textContent = `${capitalised(stepName)}: ${name}`;
    below.replaceChildren(...[timeline, codePanel(row)].filter(Boolean));
  }

  const choose = (place) => (show(rows[place]), send?.({ title, row: place }));
  const notes = [comparison.note, ...comparison.remarks].map(note);
  const content = rows.length ? [comparisonTable(comparison, choose), ...notes, below] : [];
  if (rows.length) show(rows[selected]);
  const section = panel("comparison", rows.length ? title : capitalised(title), alerts, content);
  section.classList.add("cl-wide");
  return section;
}

const capitalised = (words) => words[0].toUpperCase() + words.slice(1);

function comparisonTable(comparison, choose) {
  const { noun, rows, selected, timeParts, memoryParts, columns, capacity } = comparison;
  const group = `row-${Math.random()}`; // buttons of one name are one group, all over the page
  const longest = Math.max(...rows.map((row) => totalOf(row.times)));

  function line(row, place) {
    const radio = html("input", {
      type: "radio",
      name: group,
      checked: place === selected ? "" : null,
      "data-key": place,
      onchange: () => choose(place),
    });
    const cells = row.refusal
      ? html("td", { colspan: 4 + columns.length, class: "cl-refusal" }, row.refusal)
      : rowCells(row, comparison, longest);
    const detail = row.detail && html("small", {}, row.detail);
    const name = html("th", { scope: "row" }, html("label", {}, radio, row.name, detail));
    return html("tr", { onclick: (event) => event.target === radio || radio.click() }, name, cells);
  }

  const swatches = (parts) =>
    legend(
      parts.map(([words, fill]) => [
        svg("rect", { x: 14, y: 2, width: 16, height: 10, style: `fill: ${fill}` }),
        words,
      ]),
    );
  const heading = (words, colspan, ...more) => html("th", { scope: "col", colspan }, words, more);
  const limit = capacity ? `, of ${bytes(capacity).replace(" ", "\u00a0")}` : "";
  const head = html(
    "tr",
    {},
    heading(noun, 1),
    heading("Step time", 2, swatches(timeParts)),
    columns.map(([words]) => heading(words, 1)),
    heading(`Peak memory${limit}`, 2, swatches(memoryParts)),
  );
  const table = html("table", { "aria-label": noun }, head, rows.map(line));
  arrowsAmong([...table.querySelectorAll("input")]);
  return html("div", { class: "cl-table" }, table);
}

function rowCells(row, { timeParts, memoryParts, capacity, top }, longest) {
  const sized = (parts, sizes) => parts.map(([name, fill], i) => [name, sizes[i], fill]);
  const hidden = "hidden" in row ? [`hidden communication ${seconds(row.hidden)}`] : [];
  const figure = (words) => html("td", { class: "cl-figure" }, words);
  const stacked = (...children) => html("td", { class: "cl-stacked" }, ...children);
  return [
    figure(row.duration),
    stacked(stackedBar(sized(timeParts, row.times), longest, seconds, hidden)),
    ...row.figures.map((words) => (/\d/.test(words) ? figure(words) : html("td", {}, words))),
    figure(bytes(totalOf(row.held))),
    stacked(
      stackedBar(sized(memoryParts, row.held), top, bytes, [], capacity ?? Infinity),
      row.verdict && html("b", {}, row.verdict),
    ),
  ];
}

/** Parts are [name, size, colour]. A `limit` within the scale is a dashed line. */
function stackedBar(parts, scale, show, remarks, limit = Infinity) {
  const share = (size) => `${(100 * size) / scale}%`;
  const told = parts.flatMap(([name, size]) => (size ? `${name} ${show(size)}` : []));
  const words = [...told, ...remarks].join("\n");
  const bar = html(
    "div",
    { role: "img", tabindex: 0, "aria-label": words },
    parts.map(([, size, fill]) =>
      html("span", { style: `width: ${share(size)}; background: ${fill}` }),
    ),
    limit <= scale && html("i", { style: `left: ${share(limit)}` }),
  );
  return explain(bar, () => words);
}
