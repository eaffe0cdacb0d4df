// The fault injector's findings: how far the fault got, the results, the cost, and how to do it again.

import { html, note, panel } from "./dom.js";

const findings = (name, columns, rows) =>
  html(
    "table",
    { "aria-label": name },
    html(
      "tr",
      {},
      columns.map((words) => html("th", { scope: "col" }, words)),
    ),
    rows.map(([first, ...cells]) =>
      html(
        "tr",
        {},
        html("th", { scope: "row" }, first),
        cells.map((words) => html("td", {}, words)),
      ),
    ),
  );

export function spreadPanel({ spread, refusal }) {
  if (refusal)
    return panel("findings", "Refused", html("pre", { class: "cl-error", role: "alert" }, refusal));
  return panel(
    "findings",
    "How it spread",
    html(
      "div",
      { class: "cl-scrolls" },
      findings("Spread", ["", "reached", "how it ended"], spread.ranks),
    ),
    note(spread.note),
    spread.error && html("pre", { class: "cl-error" }, spread.error),
    spread.results.length > 0 && [
      html("h4", {}, "What the ranks returned"),
      html(
        "div",
        { class: "cl-scrolls" },
        findings("Results", ["", "healthy", "faulty", "difference"], spread.results),
      ),
    ],
    html("h4", {}, "What it cost"),
    findings("Cost", ["", "healthy", "faulty"], spread.costs),
  );
}

export const codePanel = ({ code, symptom }) =>
  panel("repeat", symptom ? "To see it again" : "In Python", html("pre", {}, code));
