// A sharded tensor: a card for each rank, before and after each step of a redistribution.

import { explain, html, label, note, onKeys, panel, picture, svg } from "./dom.js";
import { PALETTE, REDUCED_BLOCK } from "./tables.js";

export function blocksPanel({ blocks }) {
  const steps = blocks.pictures.map(blockPicture);
  const section = panel("blocks", blocks.title, note(blocks.note), ...steps);
  section.classList.add("cl-wide");
  return section;
}

function blockPicture({ title, note: words, size, captions, cards }) {
  const drawn = cards.map(rankCard);
  // Only one card of a picture is a stop for Tab, and the arrows lead to the others.
  drawn[0].setAttribute("tabindex", 0);
  drawn.forEach((card, place) =>
    onKeys(card, {
      ArrowLeft: () => drawn[place - 1]?.focus(),
      ArrowRight: () => drawn[place + 1]?.focus(),
    }),
  );
  const texts = captions.map(([x, y, caption]) => label(x, y, caption, { class: "cl-start" }));
  return html(
    "figure",
    {},
    html("h4", {}, title),
    note(words),
    picture(...size, title, texts, drawn),
  );
}

function rankCard({ box: [x, y, width, height], name, details, pieces }) {
  const card = svg(
    "g",
    { class: "cl-rank-card", role: "img", tabindex: -1, "aria-label": details },
    svg("rect", { class: "cl-ground", x, y, width, height }),
    label(x + width / 2, y - 9, name, { class: "cl-faint" }),
    pieces.flatMap(blockPiece),
  );
  return explain(card, () => details);
}

function blockPiece([x, y, width, height, colour, partial, text]) {
  const fill = colour < 0 ? REDUCED_BLOCK : PALETTE[colour % PALETTE.length];
  const kind = partial ? "cl-piece cl-term" : "cl-piece";
  return [
    svg("rect", { class: kind, x, y, width, height, fill, stroke: fill }),
    text && label(x + width / 2, y + height / 2, text),
  ];
}
