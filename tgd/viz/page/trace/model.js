// A trace's events, indexed for drawing: processes hold tracks, and a track has a row for each depth of nesting.

import { withoutFolders } from "../format.js";

const KERNEL_COLOURS = ["#6ba3f5", "#4cc7ab", "#a891f2", "#f08fb4", "#8fcf63", "#5cc6e8", "#d493e6", "#c6cc55"];
export const COLOURS = {
  compute: "#6ba3f5",
  transfer: "#f5b04c",
  driver: "#a891f2",
  peer: "#f07f74",
  client: "#b4bcc9",
};
const CLIENT_COLOURS = new Map([
  ["SCHEDULE", "#8fcf63"],
  ["COMPILE", "#4cc7ab"],
  ["WAIT", COLOURS.client],
]);
const ROUNDING = 0.002; // microseconds by which neighbours may seem to overlap

const nameOf = ({ name }) => withoutFolders(String(name));

/** The first index from `from` on whose value is above `value`, in a sorted array. */
export function firstAbove(sorted, value, from = 0) {
  let to = sorted.length;
  while (from < to) {
    const middle = (from + to) >>> 1;
    if (sorted[middle] > value) to = middle;
    else from = middle + 1;
  }
  return from;
}

function numberOf(key, numbers) {
  if (!numbers.has(key)) numbers.set(key, numbers.size);
  return numbers.get(key);
}

function runningTotals(values, amount) {
  const totals = new Float64Array(values.length + 1);
  for (let at = 0; at < values.length; at++) totals[at + 1] = totals[at] + amount(values[at]);
  return totals;
}

/** Slices that are in order and disjoint, so that any moment is found by bisection. */
class Row {
  constructor(track, depth, slices) {
    Object.assign(this, { track, depth, slices });
    this.starts = new Float64Array(slices.map((slice) => slice.start));
    this.ends = new Float64Array(slices.map((slice) => slice.end));
    this.busy = runningTotals(slices, (slice) => slice.end - slice.start);
    this.found = null; // during a search, how many matches come before each slice
    slices.forEach((slice, index) => Object.assign(slice, { row: this, index }));
  }

  /** The slice nearest to `time`, if one is within `reach`. */
  near(time, reach) {
    const distance = (slice) => (slice ? Math.max(slice.start - time, time - slice.end, 0) : Infinity);
    const index = firstAbove(this.starts, time);
    const [before, after] = [this.slices[index - 1], this.slices[index]];
    const nearest = distance(before) <= distance(after) ? before : after;
    return distance(nearest) <= reach ? nearest : null;
  }
}

function stack(track) {
  const depths = [];
  for (const slice of track.slices.sort((a, b) => a.start - b.start || b.end - a.end)) {
    const free = depths.find((row) => row.at(-1).end <= slice.start + ROUNDING);
    if (free) free.push(slice);
    else depths.push([slice]);
  }
  return depths.map((slices, depth) => new Row(track, depth, slices));
}

export class Trace {
  processes = [];
  slices = []; // in order of their starts
  flows = []; // `{from, to}`, each a `{slice, time}`
  end = 0;
  #processes = new Map();
  #kernels = new Map();
  #labels = new Map(); // each pair of a name and a line has a number, so that a search compares few texts

  constructor({ traceEvents, tgd }) {
    for (const { name } of tgd.summary.kernels) this.kernelColour(name);
    const flowEvents = traceEvents.filter((event) => !this.#add(event));
    this.processes = [...this.#processes.values()].sort((a, b) => a.order - b.order);
    for (const process of this.processes) {
      process.tracks = [...process.threads].sort(([a], [b]) => a - b).map(([, track]) => track);
      for (const track of process.tracks) track.rows = stack(track);
      const samples = process.samples.sort((a, b) => a.time - b.time);
      const [times, sizes] = ["time", "size"].map((key) => Float64Array.from(samples, (sample) => sample[key]));
      process.memory = samples.length ? { times, sizes, peak: sizes.reduce((a, b) => Math.max(a, b)) } : null;
    }
    this.slices.sort((a, b) => a.start - b.start);
    this.#join(flowEvents);
  }

  /** The costliest kernels come first, so they differ from one another. */
  kernelColour(name) {
    return KERNEL_COLOURS[numberOf(name, this.#kernels) % KERNEL_COLOURS.length];
  }

  /** Marks the slices whose name or line holds `text`, and returns them. No text ends the search. */
  search(text) {
    const wanted = text.toLowerCase();
    const verdicts = [...this.#labels.keys()].map((label) => label.toLowerCase().includes(wanted));
    const matches = (slice) => verdicts[slice.label];
    for (const row of this.processes.flatMap(({ tracks }) => tracks.flatMap(({ rows }) => rows))) {
      row.found = text ? runningTotals(row.slices, matches) : null;
    }
    return text ? this.slices.filter(matches) : [];
  }

  #process(pid) {
    if (!this.#processes.has(pid)) {
      this.#processes.set(pid, { name: `process ${pid}`, order: pid, threads: new Map(), samples: [] });
    }
    return this.#processes.get(pid);
  }

  #track(pid, tid = 0) {
    const process = this.#process(pid);
    if (!process.threads.has(tid)) process.threads.set(tid, { name: `thread ${tid}`, process, slices: [], rows: [] });
    return process.threads.get(tid);
  }

  /** Takes in an event, unless it is the end of a flow, which needs the slices first. */
  #add({ ph, pid, tid, name = "", cat = "", ts = 0, dur = 0, args = {} }) {
    if (ph === "X") {
      const track = this.#track(pid, tid);
      const colour = this.#colour(cat, name, track);
      const label = numberOf(`${name}\n${args.line ?? ""}`, this.#labels);
      const slice = { name, kind: cat, start: ts, end: ts + dur, args, colour, label, row: null, index: 0 };
      track.slices.push(slice);
      this.slices.push(slice);
    } else if (ph === "C" && name === "memory") this.#process(pid).samples.push({ time: ts, size: args.bytes });
    else if (ph === "M" && name === "process_name") this.#process(pid).name = nameOf(args);
    else if (ph === "M" && name === "process_sort_index") this.#process(pid).order = args.sort_index;
    else if (ph === "M" && name === "thread_name") this.#track(pid, tid).name = nameOf(args);
    this.end = Math.max(this.end, ts + dur);
    return ph !== "s" && ph !== "f";
  }

  #colour(kind, name, track) {
    if (kind === "kernel") return this.kernelColour(name);
    if (kind === "copy") return COLOURS.transfer;
    return CLIENT_COLOURS.get(track.name.split(" ")[0]) ?? COLOURS.driver;
  }

  #join(events) {
    const flows = new Map();
    for (const { ph, id, pid, tid = 0, ts } of events) {
      const rows = this.#process(pid).threads.get(tid)?.rows ?? [];
      const slice = rows.map((row) => row.near(ts, ROUNDING)).findLast(Boolean);
      if (slice) flows.set(id, { ...flows.get(id), [ph === "s" ? "from" : "to"]: { slice, time: ts } });
    }
    this.flows = [...flows.values()].filter(({ from, to }) => from && to).sort((a, b) => a.from.time - b.from.time);
    for (const { from, to } of this.flows) [from.slice.partner, to.slice.partner] = [to.slice, from.slice];
  }
}
