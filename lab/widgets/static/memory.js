// The selected rank's memory over time, and every rank's peak, both stacked by category.

import { axes } from "./charts.js";
import {
  button,
  choice,
  explain,
  html,
  label,
  legend,
  note,
  panel,
  picture,
  pointIn,
  svg,
} from "./dom.js";
import { bytes, clamp, colour, linear, percent, seconds, ticks } from "./scales.js";
import { shareBesideTotals } from "./margins.js";

const OVER_TIME = { left: 76, right: 1000, top: 8, bottom: 190 }; // in line with the timeline
const ACROSS = { left: 76, right: 1000, top: 8, bottom: 78 };

const sumOf = (sizes) => sizes.reduce((a, b) => a + b, 0);
const curveOf = (memory, rank) => memory.curves[memory.curveOf[rank]];

/** The point in force at `time`. Of several at one moment it is the last, unless one is the peak. */
const pointAt = ({ times, peak }, time) =>
  times[peak] === time ? peak : times.findLastIndex((at, i) => at <= time || i === 0);

/** A rank's number, and in a folded run the number of ranks for which it stands. */
const numberOf = ({ standsFor }, rank) =>
  standsFor[rank] > 1 ? `${rank} (× ${standsFor[rank].toLocaleString("en")})` : String(rank);

const blockOf = (memory, rank) => memory.blockStarts.findLastIndex((first) => first <= rank);

const breakdown = (memory, held) =>
  memory.categories.flatMap((name, i) => (held[i] ? `${name} ${bytes(held[i])}` : []));

export function memoryPanel({ memory, timeline }, replay) {
  const [chart, now] = [html("div"), html("div", { class: "cl-now" })];
  const [summary, remark] = [html("div", { class: "cl-summary" }), html("div")];
  const ranks = Object.keys(memory.curveOf).map((rank) => [rank, `rank ${numberOf(memory, rank)}`]);
  const picker = choice("Rank", ranks, memory.first, (rank) => replay.set({ rank: Number(rank) }));
  if (timeline) chart.style.width = `${100 * shareBesideTotals(timeline)}%`; // so both line up
  let [shown, curve, cursor] = [null, null, null];

  replay.watch(({ time, rank: selected }) => {
    const rank = shownFor(memory, replay.representative(selected));
    if (rank !== shown) {
      [shown, curve, picker.value] = [rank, curveOf(memory, rank), rank];
      const drawn = overTime(memory, rank, replay);
      cursor = drawn.cursor;
      chart.replaceChildren(drawn.canvas);
      summary.replaceChildren(...aboutPeak(memory, rank));
    }
    const why =
      replay.representative(selected) === rank
        ? `Rank ${rank} was simulated in place of rank ${selected}.`
        : `Rank ${selected} is left out. lab.MemoryView(run, ${selected}) has it.`;
    remark.replaceChildren(note(selected !== null && selected !== rank && why) || "");
    cursor(time);
    const held = curve.held[pointAt(curve, time)];
    const swatch = (i) => svg("rect", { x: 14, y: 1, width: 16, height: 12, fill: colour(i) });
    now.replaceChildren(
      legend(memory.categories.map((name, i) => [swatch(i), `${name} ${bytes(held[i])}`])),
    );
  });
  const toPeak = button("Peak", "Go to the peak", () =>
    replay.set({ time: curve.times[curve.peak] }),
  );
  const section = panel(
    "memory",
    "Memory",
    html("div", { class: "cl-tools" }, now, memory.ranks > 1 && picker, toPeak),
    chart,
    summary,
    remark,
    memory.ranks > 1 && peakBars(memory, replay),
  );
  section.classList.add("cl-wide");
  return section;
}

/** A rank whose curve was left out is shown by the fullest of its neighbours. */
function shownFor(memory, rank) {
  if (rank === null) return memory.first;
  return rank in memory.curveOf ? rank : memory.bars[blockOf(memory, rank)];
}

function aboutPeak(memory, rank) {
  const { times, held, peak } = curveOf(memory, rank);
  const [total, { capacity }] = [sumOf(held[peak]), memory];
  const request = memory.requests[rank]?.at(-1);
  const refused = request ? [html("br"), html("b", {}, request.text)] : [];
  if (!total)
    return [`Rank ${rank} holds no tensors. Bare NumPy arrays are not counted.`, ...refused];
  const share = capacity ? ` (${percent(total / capacity)} of ${bytes(capacity)})` : "";
  return [
    html("b", {}, `Rank ${numberOf(memory, rank)} peaks at ${bytes(total)}`),
    `${share} after ${seconds(times[peak])}: ${breakdown(memory, held[peak]).join(", ")}.`,
    ...refused,
  ];
}

/** Each request stands on what was in use. It ends in a point if it goes on past the top. */
function refusedRequests(memory, rank, x, y) {
  const { left, right, top, bottom } = OVER_TIME;
  const requests = memory.requests[rank] ?? [];
  const marks = requests.map(({ time, used, wanted, text }) => {
    const line = svg("path", { class: "cl-ran-out", d: `M${x(time)} ${top}V${bottom}` });
    if (!wanted) return line;
    const tip = Math.min(y(used + wanted), y(used) - 5);
    const cap = tip < top ? `V${top + 4}l11 -10l11 10` : `V${tip}h22`;
    const d = `M${x(time) - 11} ${y(used)}${cap}V${y(used)}z`;
    return explain(svg("g", {}, line, svg("path", { class: "cl-request", d })), () => text);
  });
  if (!requests.length) return marks;
  const { time, wanted, limit = memory.capacity } = requests.at(-1);
  const words = `out of memory${wanted ? `: asked for ${bytes(wanted)} more` : ""}`;
  const side = x(time) > (left + right) / 2 ? -1 : 1;
  return [
    limit !== memory.capacity &&
      y(limit) > top &&
      limitLine(limit, "left by the fault", OVER_TIME, y),
    ...marks,
    label(x(time) + 16 * side, top + 1, words, {
      class: `cl-asked cl-${side < 0 ? "end" : "start"}`,
    }),
  ];
}

const limitLine = (size, meaning, { left, right }, y) =>
  svg(
    "g",
    {},
    svg("path", { class: "cl-capacity", d: `M${left} ${y(size)}H${right}` }),
    meaning && label(left + 14, y(size) - 9, `${meaning} ${bytes(size)}`, { class: "cl-start" }),
  );

/** The vertical scale of a frame, its ticks, and the capacity if that is near enough to draw. */
function memoryAxis(memory, frame, count, meaning) {
  const y = linear(0, 1.1 * memory.top, frame.bottom, frame.top);
  const yTicks = ticks(0, 1.1 * memory.top, count, 1).map((size) => [y(size), bytes(size)]);
  return { y, yTicks, limit: memory.near && limitLine(memory.capacity, meaning, frame, y) };
}

function overTime(memory, rank, replay) {
  const curve = curveOf(memory, rank);
  const { times, held, peak } = curve;
  const { left, right, top, bottom } = OVER_TIME;
  const { start, end, axis } = replay;
  const ends = [axis.place(start), axis.place(end)];
  const x = (time) => linear(...ends, left, right)(axis.place(time));
  const { y, yTicks, limit } = memoryAxis(memory, OVER_TIME, 5, "capacity");
  const steps = (layers) =>
    `M${left} ${bottom}` +
    times.map((time, i) => `H${x(time)}V${y(sumOf(held[i].slice(0, layers)))}`).join("") +
    `H${right}`;
  // Each area reaches down to the axis, and the next lower one is painted over it.
  const areas = memory.categories.map((name, i) =>
    svg("path", { d: `${steps(i + 1)}V${bottom}z`, fill: colour(i), "data-name": name }),
  );
  const xTicks = end > start ? axis.ticks(start, end, 8) : [[start, seconds(start)]];
  const line = svg("line", { class: "cl-cursor", y1: top, y2: bottom });
  const canvas = picture(
    1040,
    bottom + 24,
    `Memory of rank ${rank} over time`,
    axes(
      OVER_TIME,
      xTicks.map(([time, words]) => [x(time), words]),
      yTicks,
    ),
    areas.reverse(),
    svg("path", { class: "cl-total", d: steps(areas.length) }),
    axis.breaks(start, end, x, top, bottom),
    limit,
    line,
    refusedRequests(memory, rank, x, y),
    svg("path", {
      class: "cl-crossover",
      d: `M${x(times[peak])} ${y(sumOf(held[peak])) - 6}l6 6l-6 6l-6 -6z`,
    }),
  );
  const timeAt = (event) =>
    clamp(axis.time(linear(left, right, ...ends)(pointIn(canvas, event).x)), start, end);
  explain(canvas, (event) => {
    const sizes = held[pointAt(curve, timeAt(event))];
    const heading = `${bytes(sumOf(sizes))} at ${seconds(timeAt(event))}`;
    return [heading, ...breakdown(memory, sizes).reverse()].join("\n");
  });
  canvas.addEventListener("click", (event) => replay.set({ time: timeAt(event) }));
  const cursor = (time) => ["x1", "x2"].forEach((name) => line.setAttribute(name, x(time)));
  return { canvas, cursor };
}

function peakBars(memory, replay) {
  const { left, right, top, bottom } = ACROSS;
  const { bars, block, blockStarts, standsFor } = memory;
  const pitch = Math.min(60, (right - left) / bars.length);
  const frame = { ...ACROSS, right: left + pitch * bars.length };
  const { y, yTicks, limit } = memoryAxis(memory, frame, 3);
  const stacks = bars.map((rank, place) => {
    const { held, peak } = curveOf(memory, rank);
    const box = { x: left + (place + 0.1) * pitch, width: 0.8 * pitch };
    const parts = held[peak].map((size, i) =>
      svg("rect", {
        ...box,
        y: y(sumOf(held[peak].slice(0, i + 1))),
        height: bottom - y(size),
        fill: colour(i),
      }),
    );
    const target = svg("rect", { ...box, y: top, height: bottom - top, fill: "transparent" });
    const stack = svg(
      "g",
      { class: "cl-peak", onclick: () => replay.set({ rank }) },
      parts,
      target,
    );
    const heading = `Rank ${numberOf(memory, rank)} peaks at ${bytes(sumOf(held[peak]))}`;
    return explain(stack, () => [heading, ...breakdown(memory, held[peak]).reverse()].join("\n"));
  });
  const every = 2 ** Math.ceil(Math.log2(Math.max(1, 48 / pitch)));
  const numbers = blockStarts.flatMap((rank, place) =>
    place % every ? [] : label(left + (place + 0.5) * pitch, bottom + 12, String(rank)),
  );
  const chosen = svg("rect", { class: "cl-outline", y: top, width: pitch, height: bottom - top });
  replay.watch(({ rank }) => {
    const place = blockOf(memory, replay.representative(rank) ?? memory.first);
    chosen.setAttribute("x", left + pitch * place);
  });
  const heading = `Peak by ${memory.first in standsFor ? "simulated rank" : "rank"}`;
  const caption = block > 1 ? `${heading}: the fullest of every ${block}` : heading;
  const parts = [axes(frame, [], yTicks), stacks, numbers, limit, chosen];
  return html("div", {}, note(caption), picture(1040, bottom + 22, caption, ...parts));
}
