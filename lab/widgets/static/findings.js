// What a search for bugs has found: a list to choose from, and how each finding goes wrong.

import { arrowsAmong, button, html, note, panel } from "./dom.js";

/** `viewOf` makes the elements for the scene of one finding. */
export function findingsList({ title, account, findings }, viewOf) {
  const group = `finding-${Math.random()}`; // buttons of one name are one group, all over the page
  const below = html("div", {}, findings.length > 0 && viewOf(findings[0]));
  const radios = findings.map((finding, place) =>
    html("input", {
      type: "radio",
      name: group,
      checked: place ? null : "",
      onchange: () => below.replaceChildren(...viewOf(finding).filter(Boolean)),
    }),
  );
  arrowsAmong(radios);
  const labels = radios.map((radio, i) => html("label", {}, radio, findings[i].title));
  const list = html("div", { class: "cl-bugs", role: "radiogroup", "aria-label": title }, labels);
  return [html("h3", {}, title), note(account), findings.length > 1 && list, below];
}

export function symptomPanel({ symptom, timeline }, replay) {
  const [time, row] = timeline.parting ?? [];
  const goThere = () => replay.set({ time, rank: timeline.ranks[row] ?? null });
  const section = panel(
    "symptom",
    "What goes wrong",
    html("pre", { class: "cl-error" }, symptom.text),
    symptom.parting &&
      html("p", {}, symptom.parting, button("Go there", "Go to where the runs part", goThere)),
    note(symptom.note),
  );
  section.classList.add("cl-wide");
  return section;
}
