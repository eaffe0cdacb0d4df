// The topology: each link in the colour of its load, and chunks travelling along the links.

import { explain, html, label, legend, note, onKeys, panel, picture, svg } from "./dom.js";
import { damageMarks } from "./faults.js";
import { clamp, counted, heat, percent } from "./scales.js";
import { MOST_ARROWS, SQUARE_SIZES } from "./tables.js";

const [MOST_PACKETS, MOST_TAB_STOPS] = [600, 40];
const STORAGE_HEIGHT = 34; // of the strip below the drawing

/** If the scene has `targets`, a click on a rank or a link goes to the kernel through `send`. */
export function networkPanel(scene, replay, send) {
  const { width, height, radius, shapes, edges, boxes, tags } = scene.network;
  const busy = {
    edges: new Float64Array(2 * edges.length),
    shapes: new Float64Array(shapes.length),
  };
  const lines = edges.map((edge, k) =>
    linkLine(edge, shapes, scene.playback && (() => busy.edges.subarray(2 * k))),
  );
  const aim = scene.targets && send;
  const figures = shapes.map((shape, i) =>
    shapeFigure(shape, radius, replay, () => busy.shapes[i], aim),
  );
  if (aim && scene.targets.takesLinks)
    lines.forEach((line, edge) => {
      const name = [edges[edge].a, edges[edge].b].map((end) => shapes[end].name).join(" – ");
      pressable(line, name, edges.length, () => aim({ edge }));
    });
  for (const edge of scene.targets?.edges ?? []) lines[edge].classList.add("cl-aimed");
  for (const shape of scene.targets?.shapes ?? []) figures[shape].classList.add("cl-aimed");
  const [damage, badges] = damageMarks(scene.network, replay);
  const packets = svg("g", { class: "cl-packets" });
  const frames = boxes.map(({ label: name, labelY, ...box }) =>
    svg("g", { class: "cl-node" }, svg("rect", { ...box, rx: 8 }), label(box.x + 8, labelY, name)),
  );
  const names = tags.map(({ x, y, side, text }) =>
    label(x, y, text, { class: `cl-faint ${["cl-end", "", "cl-start"][side + 1]}` }),
  );
  const canvas = picture(
    width,
    height + (scene.network.storage ? STORAGE_HEIGHT : 0),
    `Topology: ${scene.network.title}`,
    frames,
    scene.network.storage && storageBar(scene.network),
    lines,
    damage,
    figures,
    names,
    packets,
    badges,
  );
  canvas.style.maxWidth = `${1.25 * width}px`;

  replay.watch(({ rank }) => {
    measure(busy, replay.moving());
    lines.forEach((line, k) =>
      paint(line.firstChild, "stroke", Math.max(busy.edges[2 * k], busy.edges[2 * k + 1])),
    );
    figures.forEach((figure, i) => {
      paint(figure.firstChild, "fill", busy.shapes[i]);
      figure.classList.toggle("cl-chosen", shapes[i].ranks.includes(rank));
    });
    const moving = replay.moving().slice(0, MOST_PACKETS).flatMap(movesOf).slice(0, MOST_PACKETS);
    const size = clamp(0.62 * radius, 3.5, moving.length > 32 ? 5.5 : 10);
    const arrows =
      moving.length <= MOST_ARROWS ? moving.map((move) => intention(move, edges, radius)) : [];
    packets.replaceChildren(
      svg(
        "g",
        {},
        arrows,
        moving.map((move) => packet(move, edges, size, radius)),
      ),
    );
  });

  const notes = [aim && scene.targets.hint, scene.network.note, scene.playback?.note]
    .filter(Boolean)
    .join(" ");
  const below = [key(scene), note(notes), provenance(scene)];
  const section = panel("network", scene.network.title, canvas, ...below);
  section.classList.toggle("cl-wide", width > 600);
  return section;
}

/** Every rank has a link of its own to the storage, so none is drawn. */
function storageBar({ storage, width, height }) {
  const box = { x: 8, y: height + 4, width: width - 16, height: STORAGE_HEIGHT - 8, rx: 8 };
  const words = label(width / 2, height + STORAGE_HEIGHT / 2, storage);
  return svg("g", { class: "cl-shape cl-switch" }, svg("rect", box), words);
}

/** The topology's own notes. Among other panels they start folded. */
function provenance({ network, panels }) {
  return (
    network.provenance.length > 0 &&
    html(
      "details",
      { class: "cl-note", open: panels.length === 1 ? "" : null },
      html("summary", {}, "What was measured, and what is assumed"),
      html(
        "ul",
        { style: "margin: 2px 0; overflow-wrap: anywhere" },
        network.provenance.map((words) => html("li", {}, words)),
      ),
    )
  );
}

function paint(element, property, share) {
  element.style[property] = share > 0 ? heat(share) : "";
}

/** A link's load is the share of the round for which it is busy, summed over what is under way. */
function measure(busy, positions) {
  for (const [kind, shares] of Object.entries(busy)) {
    shares.fill(0);
    for (const { round, pace } of positions) {
      const load = round?.load?.[kind] ?? [];
      for (let i = 0; i < load.length; i += 2) shares[load[i]] += (pace * load[i + 1]) / 1000;
    }
  }
}

function linkLine(edge, shapes, shares) {
  const points = edge.points.join(" ");
  const [a, b] = [shapes[edge.a].name, shapes[edge.b].name];
  const line = svg(
    "g",
    { class: "cl-link" },
    svg("polyline", { points, "stroke-width": edge.stroke }),
    svg("polyline", { points, class: "cl-target" }),
  );
  return explain(line, () => {
    const cables = edge.cables > 1 ? ` in ${counted(edge.cables, "cable")}` : "";
    const facts = `${a} – ${b}\n${edge.bandwidth} each way${cables}, latency ${edge.latency}`;
    if (!shares) return facts;
    const [there, back] = [0, 1].map((way) => percent(Math.min(1, shares()[way])));
    return `${facts}\nbusy now: ${there} toward ${b}, ${back} toward ${a}`;
  });
}

function shapeFigure(shape, radius, replay, inside, aim) {
  const { x, y, kind, ranks } = shape;
  const half =
    kind in SQUARE_SIZES ? SQUARE_SIZES[kind] * radius : shape.label ? 10 : Math.min(radius, 5);
  const reach = Math.max(
    shape.halfWidth || half,
    kind === "switch" ? 3.8 * shape.label.length + 5 : 0,
  );
  const outline =
    kind === "device" || kind === "hub"
      ? svg("circle", { cx: x, cy: y, r: shape.halfWidth || radius })
      : svg("rect", {
          x: x - reach,
          y: y - half,
          width: 2 * reach,
          height: 2 * half,
          rx: Math.min(3, half / 2),
        });
  const size = ranks.length ? Math.min(15, (shape.label.length > 2 ? 0.8 : 1.05) * radius) : 12;
  const figure = svg(
    "g",
    { class: `cl-shape cl-${kind}`, "data-name": shape.name },
    outline,
    shape.label && label(x, y, shape.label, { "font-size": size }),
  );
  if (ranks.length) {
    const choose = () => replay.set({ rank: ranks.includes(replay.state.rank) ? null : ranks[0] });
    const count = replay.scene.network.shapes.length;
    pressable(figure, shape.name, count, aim ? () => aim({ rank: ranks[0] }) : choose);
    figure.classList.toggle("cl-unused", ranks[0] >= replay.scene.network.used);
  }
  return explain(
    figure,
    () => shape.name + (inside() ? `\nbusiest link inside: ${percent(Math.min(1, inside()))}` : ""),
  );
}

/** The Tab key stops at it too, unless it is one of very many. */
function pressable(element, name, count, action) {
  element.addEventListener("click", action);
  onKeys(element, { Enter: action, " ": action });
  element.setAttribute("role", "button");
  element.setAttribute("aria-label", name);
  element.setAttribute("tabindex", count <= MOST_TAB_STOPS ? 0 : -1);
  element.dataset.key = encodeURIComponent(name);
}

/** The moves of a round. When it repeats, each carries what its upstream neighbour carried before. */
function movesOf({ round, repetition, part, spec }) {
  const moves = round?.moves ?? [];
  const queued = new Map();
  return moves.flatMap(([chunk, count, reduces, path], index) => {
    if (!path.length) return [];
    for (let i = 0, at = index; round.upstream && i < repetition; i++) {
      at = round.upstream[at];
      chunk = moves[at][0];
    }
    const place = queued.get(path[0]) ?? 0;
    queued.set(path[0], place + 1);
    const plain = chunk === null || spec.message || spec.empty;
    return [{ words: plain ? "" : `${chunk}${count > 1 ? "…" : ""}`, reduces, path, part, place }];
  });
}

const pointsOf = (path, edges) =>
  path.flatMap((way) => (way % 2 ? edges[way >> 1].points.toReversed() : edges[way >> 1].points));

/** From sender to receiver, so that a paused picture still says where each chunk is going. */
function intention({ path }, edges, radius) {
  if (path.length < 2) return null;
  const points = pointsOf(path, edges);
  const [[x1, y1], [x2, y2]] = [points[0], points.at(-1)];
  const length = Math.hypot(x2 - x1, y2 - y1);
  const [from, to] = [radius + 4, length - radius - 4];
  const bow = Math.min(26, length / 6);
  return (
    to - from > 24 &&
    svg(
      "g",
      {
        class: "cl-intention",
        transform: `translate(${x1} ${y1}) rotate(${(Math.atan2(y2 - y1, x2 - x1) * 180) / Math.PI})`,
      },
      svg("path", { d: `M${from} -5Q${length / 2} ${-5 - bow} ${to - 8} -7`, fill: "none" }),
      svg("path", { d: `M${to} -4l-8 -7.5l-3 8z`, stroke: "none" }),
    )
  );
}

function packet({ words, reduces, path, part, place }, edges, size, radius) {
  const points = pointsOf(path, edges);
  const steps = points.slice(1).map(([x, y], i) => Math.hypot(x - points[i][0], y - points[i][1]));
  const length = steps.reduce((sum, step) => sum + step, 0);
  // It starts and ends beside the devices, and those that leave by one link form a queue.
  const clear = Math.min(radius + size + 2, length / 2.5);
  const start = Math.min(clear + place * 1.9 * size, length / 2);
  let [left, i] = [start + part * (length - clear - start), 0];
  while (i < steps.length - 1 && (left > steps[i] || !steps[i])) left -= steps[i++];
  const [dx, dy] = [0, 1].map((axis) => (points[i + 1][axis] - points[i][axis]) / (steps[i] || 1));
  const aside = 0.55 * size; // keep to the right, clear of traffic the other way
  const [x, y] = [points[i][0] + left * dx - aside * dy, points[i][1] + left * dy + aside * dx];
  const shown =
    size >= (words.length > 2 ? 10 : 7) &&
    label(0, 0, words, { "font-size": size * (words.length > 2 ? 0.8 : 1.2) });
  return svg(
    "g",
    { class: "cl-packet", "data-chunk": words, transform: `translate(${x} ${y})` },
    token(reduces, size),
    shown,
  );
}

const token = (reduces, size) =>
  reduces
    ? svg("circle", { class: "cl-reduce", r: 1.05 * size })
    : svg("rect", {
        class: "cl-copy",
        x: -0.9 * size,
        y: -0.9 * size,
        width: 1.8 * size,
        height: 1.8 * size,
      });

function key(scene) {
  const bar = (width, share) =>
    svg(
      "g",
      { class: "cl-link" },
      svg("polyline", {
        points: "1,7 29,7",
        "stroke-width": width,
        style: share ? `stroke: ${heat(share)}` : null,
      }),
    );
  const kinds = new Map(scene.network.edges.map((edge) => [edge.bandwidth, edge.stroke]));
  const widths = [...kinds]
    .sort((a, b) => a[1] - b[1])
    .slice(0, 4)
    .map(([words, width]) => [bar(width), words]);
  if (!scene.playback?.transfers.length) return legend(widths);
  const centred = (reduces) => svg("g", { transform: "translate(21 7)" }, token(reduces, 6));
  const loads = [
    [0.01, "in use"],
    [0.5, "half busy"],
    [1, "full"],
  ].map(([share, words]) => [bar(5, share), words]);
  return legend([...widths, ...loads, [centred(true), "reduce"], [centred(false), "copy"]]);
}
