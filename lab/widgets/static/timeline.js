// A row for each rank. Zoom with the buttons, a drag or Ctrl and the wheel; click for the call.

import {
  button,
  explain,
  html,
  label,
  legend,
  note,
  onKeys,
  panel,
  picture,
  pointIn,
  svg,
} from "./dom.js";
import { describeColumn, mixedSlivers, overviewColumns } from "./overview.js";
import { clamp, linear } from "./scales.js";
import {
  TIMELINE_WIDTH,
  labelledRows,
  rankLabels,
  shareBesideTotals,
  totalsTable,
} from "./margins.js";
import {
  MOMENTS,
  classOf,
  describe,
  findMicrobatches,
  headline,
  nameComputeAfterSpans,
  outline,
  sampleOf,
  wordsFor,
} from "./stretches.js";
import { CALL_FIELDS, LANES, LEGENDS, MERGEABLE, NEVER_MERGED, STOPPED } from "./tables.js";

const SLIVER = 2; // in pixels
const [PLOT_LEFT, PLOT_RIGHT, PLOT_TOP] = [76, 1000, 26];
const HINT =
  "Click a bar for its call. Drag to zoom. Keys: arrows move, + and − zoom, 0 shows all.";

export function timelinePanel(scene, replay) {
  const data = scene.timeline;
  const calls = data.calls.map((values) =>
    Object.fromEntries(CALL_FIELDS.map((field, i) => [field, values[i]])),
  );
  const stretches = data.stretches.map(([row, kind, start, end, name, line, call]) => ({
    row,
    start,
    end,
    kind: data.kinds[kind],
    name: data.texts[name],
    line: data.texts[line],
    call: calls[call],
  }));
  const byRow = data.ranks.map(() => []);
  for (const stretch of stretches) byRow[stretch.row].push(stretch);
  byRow.forEach(nameComputeAfterSpans);
  byRow.forEach(findMicrobatches);
  const stops = stretches.filter(({ kind }) => STOPPED.includes(kind));
  const h = clamp(400 / data.ranks.length, 2, 30);
  const bottom = PLOT_TOP + h * data.ranks.length;
  const { axis } = replay;
  const whole = [data.start, Math.max(data.end, data.start + 1e-9)];
  let [[from, to], chosen] = [whole, null];
  const inView = () => [axis.place(from), axis.place(to)];
  const x = (time) =>
    clamp(linear(...inView(), PLOT_LEFT, PLOT_RIGHT)(axis.place(time)), PLOT_LEFT, PLOT_RIGHT);
  const timeAt = (event) =>
    clamp(
      axis.time(linear(PLOT_LEFT, PLOT_RIGHT, ...inView())(pointIn(canvas, event).x)),
      from,
      to,
    );

  const [bars, marks] = [svg("g"), svg("g", { class: "cl-marks" })];
  const band = svg("rect", { class: "cl-band", y: PLOT_TOP, height: bottom - PLOT_TOP, width: 0 });
  const [labelled, middleOf] = [labelledRows(data, h), (row) => PLOT_TOP + (row + 0.5) * h];
  const names = rankLabels(data, labelled, PLOT_LEFT - 6, middleOf);
  const headings = data.headings.map(([row, title]) =>
    label(4, PLOT_TOP + (row + 0.6) * h, title, { class: "cl-start", "font-weight": "bold" }),
  );
  const layers = [names, headings, bars, band, marks];
  const canvas = picture(TIMELINE_WIDTH, bottom + 4, `Timeline. ${HINT}`, ...layers);
  const details = html("div", { class: "cl-details", "aria-live": "polite" }, HINT);
  canvas.setAttribute("tabindex", 0);

  function box({ row, kind, start, end }) {
    const [top, base] = LANES[kind];
    const [left, width] = MOMENTS[kind]
      ? [x(start) - 3, 6]
      : [x(start), Math.max(x(end) - x(start), 0.6)];
    return { x: left, y: PLOT_TOP + (row + top) * h, width, height: (base - top) * h };
  }

  /** Whether the view reaches past the part whose bars the kernel has sent. */
  function isMerged() {
    const [first, last] = data.overview?.detailed ?? whole;
    return from < first || to > last;
  }

  const isDrawn = ({ kind, start, end }) =>
    end >= from && start <= to && (!isMerged() || NEVER_MERGED.includes(kind));

  function draw() {
    const outlines = Object.fromEntries(data.kinds.map((kind) => [kind, []]));
    const [words, slivers, strikes] = [[], [], []];
    for (const stretch of stretches) {
      if (!isDrawn(stretch)) continue;
      const { x: left, y, width, height } = box(stretch);
      if (stretch.kind === "fault" && stretch.start >= from)
        strikes.push(`M${left} ${y}v${height}`);
      if (MOMENTS[stretch.kind]) {
        const size = clamp(h / 4, 2, 6);
        outlines[stretch.kind].push(`M${left + 3} ${y + height / 2}${MOMENTS[stretch.kind](size)}`);
      } else if (width < SLIVER && MERGEABLE.includes(stretch.kind)) slivers.push(stretch);
      else if (stretch.kind !== "micro-batch" || width > 2 * SLIVER) {
        const gap = width > 6 && !stretch.microbatch ? 1 : 0;
        outlines[stretch.kind].push(outline(left, y, width - gap, height));
      }
      const name = height >= 13 && wordsFor(stretch, width);
      if (name && !isHidden(stretch))
        words.push(
          label(left + width / 2, y + height / 2, name, { class: classOf(stretch.kind, "on-") }),
        );
    }
    const columns = isMerged()
      ? overviewColumns(data, from, to, box)
      : mixedSlivers(slivers, x, box);
    for (const [kind, shape] of columns) outlines[kind].push(shape);
    const grid = (data.end ? axis.ticks(from, to, 8) : [[0, "0 s"]]).map(([time, text]) =>
      svg(
        "g",
        { class: "cl-tick" },
        svg("line", { x1: x(time), x2: x(time), y1: PLOT_TOP - 4, y2: bottom }),
        label(x(time), 11, text),
      ),
    );
    const paths = data.kinds.map((kind) =>
      svg("path", { class: classOf(kind), d: outlines[kind].join("") }),
    );
    const struck = svg("path", { class: "cl-strike", d: strikes.join("") });
    const breaks = axis.breaks(from, to, x, PLOT_TOP, bottom);
    bars.replaceChildren(...grid, ...paths, struck, ...words, ...breaks, ...partingMark());
    mark();
  }

  /** A ring where two runs part, with a line up through the healthy run at the same moment. */
  function partingMark() {
    const [time, row] = data.parting ?? [];
    if (!(from <= time && time <= to)) return [];
    const line = svg("line", { x1: x(time), x2: x(time), y1: PLOT_TOP, y2: bottom });
    const ring = row !== null && svg("circle", { cx: x(time), cy: middleOf(row), r: 9 });
    return [svg("g", { class: "cl-parting" }, line, ring)];
  }

  /** Whether another bar lies over this one's words. */
  function isHidden({ row, kind, start, end }) {
    if (kind === "fault") return true;
    const covers = (stop) => stop.row === row && stop.start < end && start < stop.end;
    return !STOPPED.includes(kind) && stops.some(covers);
  }

  function mark() {
    const { time, rank } = replay.state;
    const row = rank === null ? -1 : data.ranks.lastIndexOf(replay.representative(rank));
    const visible = (start, end) => end >= from && start <= to;
    marks.replaceChildren(
      svg(
        "g",
        {},
        row >= 0 &&
          svg("rect", {
            class: "cl-row",
            x: 0,
            y: PLOT_TOP + row * h,
            width: PLOT_RIGHT,
            height: h,
          }),
        chosen &&
          visible(chosen.start, chosen.end) &&
          svg("rect", { class: "cl-outline", ...box(chosen) }),
        visible(time, time) &&
          svg("line", {
            class: "cl-cursor",
            x1: x(time),
            x2: x(time),
            y1: PLOT_TOP - 6,
            y2: bottom + 4,
          }),
      ),
    );
  }

  /** Both are in places along the axis. */
  function show(start, length) {
    const [first, last] = whole.map((time) => axis.place(time));
    const span = clamp(length, Math.max(1e-9, whole[1] * 1e-11), last - first);
    const left = clamp(start, first, last - span);
    from = left > first ? axis.time(left) : whole[0];
    to = left < last - span ? axis.time(left + span) : whole[1];
    draw();
  }

  function zoom(factor, time = clamp(replay.state.time, from, to)) {
    const [[left, right], about] = [inView(), axis.place(time)];
    show(about - (about - left) / factor, (right - left) / factor);
  }

  function choose(stretch, time = stretch?.start) {
    if (!stretch) return;
    chosen = stretch;
    details.replaceChildren(...describe(stretch, data));
    const isReplayed = stretch.row >= (data.headings.at(-1)?.[0] ?? 0);
    const transfer = isReplayed ? (stretch.call?.transfer ?? null) : null;
    replay.set({ time, rank: data.ranks[stretch.row], transfer });
  }

  const rowAt = (point) => Math.floor((point.y - PLOT_TOP) / h);

  function under(event) {
    const point = pointIn(canvas, event);
    const distance = (stretch) => {
      const { x: left, y, width, height } = box(stretch);
      const away = Math.hypot(
        Math.max(left - point.x, point.x - left - width, 0),
        Math.max(y - point.y, point.y - y - height, 0),
      );
      return stretch.end < from || stretch.start > to
        ? Infinity
        : away + width / 1e4 - (STOPPED.includes(stretch.kind) ? 0.1 : 0);
    };
    const row = byRow[rowAt(point)] ?? [];
    const nearest = row.reduce((a, b) => (distance(b) <= distance(a) ? b : a), row[0]);
    return nearest && distance(nearest) < 5 ? nearest : null;
  }

  let pressed = null;
  canvas.addEventListener("pointerdown", (event) => {
    pressed = timeAt(event);
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (pressed === null) return;
    const ends = [x(pressed), x(timeAt(event))];
    band.setAttribute("x", Math.min(...ends));
    band.setAttribute("width", Math.abs(ends[1] - ends[0]));
  });
  canvas.addEventListener("pointerup", (event) => {
    const [start, time, stretch] = [pressed ?? timeAt(event), timeAt(event), under(event)];
    pressed = null;
    band.setAttribute("width", 0);
    const [a, b] = [axis.place(start), axis.place(time)];
    if (Math.abs(x(time) - x(start)) > 6) show(Math.min(a, b), Math.abs(b - a));
    else if (stretch) choose(stretch, clamp(time, stretch.start, stretch.end));
    else replay.set({ time });
  });
  canvas.addEventListener(
    "wheel",
    (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      zoom(event.deltaY < 0 ? 1.3 : 1 / 1.3, timeAt(event));
    },
    { passive: false },
  );

  const along = (step) =>
    choose(chosen ? byRow[chosen.row][byRow[chosen.row].indexOf(chosen) + step] : stretches[0]);
  const across = (step) => {
    const rows =
      step > 0 ? byRow.slice((chosen?.row ?? -1) + 1) : byRow.slice(0, chosen?.row).reverse();
    const row = rows.find((others) => others.length) ?? [];
    choose(row.findLast((stretch) => stretch.start <= replay.state.time) ?? row[0]);
  };
  const all = () => show(whole[0], Infinity);
  onKeys(canvas, {
    ArrowLeft: () => along(-1),
    ArrowRight: () => along(1),
    ArrowUp: () => across(-1),
    ArrowDown: () => across(1),
    "+": () => zoom(2),
    "=": () => zoom(2),
    "-": () => zoom(0.5),
    0: all,
  });
  explain(canvas, (event) => {
    const stretch = event.clientX !== undefined && under(event);
    if (stretch || event.clientX === undefined) return stretch && headline(stretch, data);
    return isMerged() && describeColumn(data, rowAt(pointIn(canvas, event)), timeAt(event));
  });

  replay.watch(({ time }) => {
    const [left, right] = inView();
    if (time < from || time > to)
      show(axis.place(time) - (right - left) / 10, right - left); // follow the player
    else mark();
  });
  draw();
  const used = data.kinds.filter(
    (kind, number) =>
      stretches.some((stretch) => stretch.kind === kind) ||
      data.overview?.shares.some(([, other]) => other === number),
  );
  const failed = stretches.filter(({ kind }) => kind === "failed");
  const errors = new Set(failed.map(({ call }) => data.texts[call.error]));
  const meanings = { ...LEGENDS, failed: [...errors].join(", ") };
  const coloured = used.filter((kind) => kind !== "micro-batch");
  const ring = svg("circle", { class: "cl-parting", cx: 22, cy: 7, r: 5 });
  const tools = html(
    "div",
    { class: "cl-tools" },
    legend([
      ...coloured.map((kind) => [sampleOf(kind), meanings[kind]]),
      ...(data.parting ? [[ring, "the runs part"]] : []),
    ]),
    button("+", "Zoom in", () => zoom(2)),
    button("−", "Zoom out", () => zoom(0.5)),
    button("All", "Show the whole run", all),
  );
  const section = panel(
    "timeline",
    "Timeline, in simulated time",
    tools,
    canvas,
    data.totals.length > 0 && totalsTable(data, labelled, bottom + 4, middleOf),
    details,
    note([data.note, axis.note].filter(Boolean).join(" ")),
  );
  section.classList.add("cl-wide");
  section.style.gridTemplateColumns = `${100 * shareBesideTotals(data)}% minmax(0, 1fr)`;
  return section;
}
