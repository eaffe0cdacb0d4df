// The state that all the views share, and where every transfer is at any moment.

import { TimeAxis } from "./folds.js";
import { clamp } from "./scales.js";

export class Replay {
  constructor(scene) {
    this.scene = scene;
    [this.start, this.end] = scene.window ?? [0, 0];
    this.axis = new TimeAxis(scene.folds);
    this.transfers = scene.playback?.transfers ?? [];
    this.byId = new Map(this.transfers.map((transfer) => [transfer.id, transfer]));
    for (const spec of scene.playback?.specs ?? []) prepare(spec);
    this.edges =
      scene.timeline?.stretches.flatMap((stretch) => stretch.slice(2, 4)) ??
      scene.memory?.curves[0].times ??
      [];
    this.listeners = [];
    this.state = { time: scene.opensAt ?? this.start, rank: null, transfer: null };
    if (this.byId.has(scene.focus)) this.open(scene.focus);
  }

  /** Call `listener` now and after every change. */
  watch(listener) {
    this.listeners.push(listener);
    listener(this.state);
  }

  set(changes) {
    Object.assign(this.state, changes);
    this.state.time = clamp(this.state.time, this.start, this.end);
    this.positions = null;
    for (const listener of this.listeners) listener(this.state);
  }

  open(id) {
    this.set({ transfer: id, time: this.byId.get(id).start });
  }

  /** The rank that was simulated in place of `rank`. Unless the run is folded, that is itself. */
  representative(rank) {
    if (rank === null) return null;
    return this.scene.classes?.findLast(([first]) => first <= rank)?.[1] ?? rank;
  }

  specOf(transfer) {
    return this.scene.playback.specs[transfer.spec];
  }

  /** The positions of the transfers that are under way. */
  moving() {
    const { time } = this.state;
    this.positions ??= this.transfers
      .filter((transfer) => transfer.start <= time && time < transfer.end)
      .map((transfer) => this.position(transfer, time));
    return this.positions;
  }

  /** The transfer to show in detail: the chosen one, else one under way, else the latest. */
  featured() {
    const { time, rank, transfer } = this.state;
    const chosen = this.byId.get(transfer);
    if (chosen && chosen.start <= time && time <= chosen.end) return this.position(chosen, time);
    const involves = (position) => position.spec.ranks.includes(this.representative(rank));
    const found = this.moving().find(involves) ?? this.moving()[0];
    if (found) return found;
    let latest = this.transfers[0];
    for (const other of this.transfers) {
      if (other.end <= time && (other.end >= latest.end || latest.end > time)) latest = other;
    }
    return latest && this.position(latest, time);
  }

  /** Which round a transfer is in, how far through it, and how fast beside an idle network. */
  position(transfer, time) {
    const spec = this.specOf(transfer);
    if (time >= transfer.end || !spec.total) {
      return {
        transfer,
        spec,
        done: time >= transfer.end ? spec.count : 0,
        part: 0,
        pace: 0,
      };
    }
    const [progress, pace] = between(this.knots(transfer), 1, Math.max(time, transfer.start));
    const round = spec.rounds.findLast((step) => step.begins <= progress * (1 + NUDGE));
    const laps = round.duration ? (progress - round.begins) / round.duration : 0;
    const repetition = clamp(Math.floor(laps + 1e-5), 0, round.repeat - 1);
    const part = clamp(laps - repetition, 0, 1);
    const started = time >= transfer.start;
    return {
      transfer,
      spec,
      round: started && round,
      repetition,
      part,
      pace,
      done: round.first + repetition,
    };
  }

  /** Pairs of (idle-network progress, time), between which a transfer moves evenly. */
  knots(transfer) {
    const total = this.specOf(transfer).total;
    return [[0, transfer.start], ...(transfer.marks ?? []), [total, transfer.end]];
  }

  /** When `done` rounds of a transfer are over. */
  timeAfter(transfer, done) {
    const spec = this.specOf(transfer);
    if (done <= 0) return transfer.start;
    if (done >= spec.count) return transfer.end;
    const round = spec.rounds.findLast((step) => step.first <= done);
    return between(
      this.knots(transfer),
      0,
      round.begins + (done - round.first) * round.duration,
    )[0];
  }

  /** The nearest moment after (1) or before (-1) `time` at which a round begins or ends. */
  boundary(time, direction) {
    let nearest = direction > 0 ? this.end : this.start;
    const consider = (moment) => {
      const ahead = (moment - time) * direction > time * 1e-13;
      if (ahead && (nearest - moment) * direction > 0) nearest = moment;
    };
    if (!this.transfers.length) this.edges.forEach(consider);
    for (const transfer of this.transfers) {
      consider(transfer.start);
      consider(transfer.end);
      if (transfer.start <= time && time <= transfer.end) {
        const { done } = this.position(transfer, time);
        for (const rounds of [done - 1, done, done + 1]) consider(this.timeAfter(transfer, rounds));
      }
    }
    return nearest;
  }
}

const NUDGE = 1e-7; // a time on a boundary, give or take rounding, belongs to the next round

function prepare(spec) {
  spec.total = spec.count = 0;
  for (const round of spec.rounds) {
    [round.begins, round.first] = [spec.total, spec.count];
    round.load ??= spec.load; // a pipeline has one load for all its rounds
    spec.total += round.duration * round.repeat;
    spec.count += round.repeat;
  }
}

/** Along a broken line, from a value in column `known` to the other column's value and slope. */
function between(knots, known, value) {
  const after = knots.findIndex((knot) => knot[known] > value);
  if (after < 1) return [knots.at(after)[1 - known], 0];
  const [a, b] = [knots[after - 1], knots[after]];
  const slope = (b[1 - known] - a[1 - known]) / (b[known] - a[known]);
  return [a[1 - known] + slope * (value - a[known]), slope];
}
