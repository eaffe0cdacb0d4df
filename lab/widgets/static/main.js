// Puts a scene's panels on the page, around one shared time and one shared selection.
//
// lab/scenes/schema describes every field of a scene. The module "tables.js", which the others
// import, has no file: bundle.py writes it from lab/scenes/appearance.py.

import { atlasPanel } from "./atlas.js";
import { blocksPanel } from "./blocks.js";
import { metricsPanel } from "./charts.js";
import { comparisonPanel } from "./comparison.js";
import { costsPanel } from "./costs.js";
import { diagnosisPanel } from "./diagnosis.js";
import { html, tooltips } from "./dom.js";
import { faultsPanel } from "./faults.js";
import { findingsList, symptomPanel } from "./findings.js";
import { gridPanel } from "./grid.js";
import { memoryPanel } from "./memory.js";
import { networkPanel } from "./network.js";
import { player } from "./player.js";
import { Replay } from "./replay.js";
import { sharingPanel } from "./sharing.js";
import { codePanel, spreadPanel } from "./spread.js";
import { timelinePanel } from "./timeline.js";
import { linksPanel, matrixPanel } from "./totals.js";
import { pushesPanel, stalenessPanel, trainingLossPanel } from "./training.js";

const PANELS = {
  network: networkPanel,
  grid: gridPanel,
  timeline: timelinePanel,
  matrix: matrixPanel,
  links: linksPanel,
  metrics: metricsPanel,
  memory: memoryPanel,
  costs: costsPanel,
  diagnosis: diagnosisPanel,
  blocks: blocksPanel,
  sharing: sharingPanel,
  trainingLoss: trainingLossPanel,
  staleness: stalenessPanel,
  pushes: pushesPanel,
  atlas: atlasPanel,
  spread: spreadPanel,
  code: codePanel,
  comparison: comparisonPanel,
};

export function mount(parent, json, send) {
  const scene = JSON.parse(json);
  const root = html(
    "div",
    // The second attribute keeps JupyterLab from taking keys such as the arrows for itself.
    { class: "cl-root", "data-lm-suppress-shortcuts": "true" },
    scene.findings ? findingsList(scene, sceneElements) : sceneElements(scene, send),
  );
  tooltips(root);
  keepingPlace(parent, () => parent.replaceChildren(root));
}

function sceneElements(scene, send) {
  const replay = new Replay(scene);
  const panels = (names) =>
    html(
      "div",
      { class: "cl-panels" },
      names.map((name) => PANELS[name](scene, replay, send)),
    );
  const above = (name) => name === "diagnosis" || name === "costs";
  return [
    scene.window && html("h3", {}, scene.title),
    scene.symptom && symptomPanel(scene, replay),
    scene.faults?.lines.length > 0 && faultsPanel(scene, replay),
    panels(scene.panels.filter(above)),
    replay.end > replay.start && player(replay),
    panels(scene.panels.filter((name) => !above(name))),
  ];
}

/** A new scene replaces every element, but the reader's focus and scrolling should stay. */
function keepingPlace(parent, replace) {
  const key = parent.querySelector(":focus")?.dataset.key;
  const top = parent.querySelector(".cl-scrolls")?.scrollTop;
  replace();
  parent.querySelector(".cl-scrolls")?.scrollTo({ top });
  if (key) parent.querySelector(`[data-key="${key}"]`)?.focus({ preventScroll: true });
}

export default {
  render({ model, el }) {
    const draw = () => mount(el, model.get("_scene"), (message) => model.send(message));
    model.on("change:_scene", draw);
    draw();
    return () => model.off("change:_scene", draw);
  },
};
