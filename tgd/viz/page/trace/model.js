// A trace's events, indexed for drawing: processes hold tracks, and a track has a row for each depth of nesting.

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
const MOST_ROWS = 8; // of a track
const MARK_COLOUR = "#d9c7a0";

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
    for (const slice of slices) slice.row = this;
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

/** Where the rows run out, the slice that would end first is drawn short. It keeps its `duration`. */
function stack(track) {
  const depths = [];
  track.slices.sort((a, b) => a.start - b.start || b.end - a.end);
  track.slices.forEach((slice, index) => {
    slice.index = index;
    let row = depths.find((slices) => slices.at(-1).end <= slice.start + ROUNDING);
    if (!row && depths.length === MOST_ROWS) {
      row = depths.reduce((a, b) => (b.at(-1).end < a.at(-1).end ? b : a));
      row.at(-1).end = slice.start;
    }
    if (row) row.push(slice);
    else depths.push([slice]);
  });
  return depths.map((slices, depth) => new Row(track, depth, slices));
}

export class Trace {
  processes = [];
  slices = []; // in order of their starts
  flows = []; // `{from, to}`, a send and its receive
  marks; // the times at which calls ended, in order
  end = 0;
  #hosts;
  #processes = new Map();
  #kernels = new Map();
  #labels = new Map(); // slices of one kind, name and line share a label, so that a search compares few texts

  constructor({ traceEvents, tgd }) {
    this.#hosts = Object.entries(tgd.summary.hosts).sort(([a], [b]) => b.length - a.length);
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
    this.slices.forEach((slice, number) => (slice.number = number));
    this.marks = new Float64Array(this.slices.filter(({ kind }) => kind === "mark").map(({ end }) => end)).sort();
    this.#join(flowEvents);
  }

  /** With the hosts' short names in the place of their sockets. */
  shortened(text) {
    return this.#hosts.reduce((result, [host, name]) => result.split(host).join(name), text);
  }

  /** The costliest kernels come first, so they differ from one another. */
  kernelColour(name) {
    return KERNEL_COLOURS[numberOf(name, this.#kernels) % KERNEL_COLOURS.length];
  }

  /**
   * Marks and returns the calls of a `kernel`, from one `line` if that is given, or else the slices whose name or line
   * holds `find`. With neither, the search ends.
   */
  search({ find = "", kernel, line }) {
    const text = find.trim().toLowerCase();
    const isWanted = kernel
      ? (label) => label.kind === "kernel" && label.name === kernel && (!line || label.line === line)
      : (label) => `${label.name}\n${label.line}`.toLowerCase().includes(text);
    for (const label of this.#labels.values()) label.isFound = isWanted(label);
    const [isSearching, matches] = [Boolean(kernel || text), (slice) => slice.label.isFound];
    for (const row of this.processes.flatMap(({ tracks }) => tracks.flatMap(({ rows }) => rows))) {
      row.found = isSearching ? runningTotals(row.slices, matches) : null;
    }
    return isSearching ? this.slices.filter(matches) : [];
  }

  #label(kind, name, line) {
    const key = `${kind}\n${name}\n${line}`;
    if (!this.#labels.has(key)) this.#labels.set(key, { kind, name: this.shortened(name), line, isFound: false });
    return this.#labels.get(key);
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
    const length = args.full_duration_us ?? dur; // the file cuts a transfer short where a later one outlasts it
    if (ph === "X") {
      const [track, label] = [this.#track(pid, tid), this.#label(cat, name, args.line ?? "")];
      const slice = {
        name: label.name,
        kind: cat,
        start: ts,
        end: ts + length,
        duration: length,
        args,
        colour: this.#colour(cat, name, track),
        label,
        track,
        row: null,
        index: 0, // on its track
        number: 0, // in the trace
      };
      track.slices.push(slice);
      this.slices.push(slice);
    } else if (ph === "C" && name === "memory") this.#process(pid).samples.push({ time: ts, size: args.bytes });
    else if (ph === "M" && name === "process_name") this.#process(pid).name = this.shortened(args.name ?? "");
    else if (ph === "M" && name === "process_sort_index") this.#process(pid).order = args.sort_index;
    else if (ph === "M" && name === "thread_name") this.#track(pid, tid).name = this.shortened(args.name ?? "");
    this.end = Math.max(this.end, ts + length);
    return ph !== "s" && ph !== "f";
  }

  #colour(kind, name, track) {
    if (kind === "kernel") return this.kernelColour(name);
    if (kind === "copy") return COLOURS.transfer;
    if (kind === "mark") return MARK_COLOUR;
    return CLIENT_COLOURS.get(track.name.split(" ")[0]) ?? COLOURS.driver;
  }

  /** The end of a flow is at the start of its slice. Both slices get the `transit` from sender to receiver. */
  #join(events) {
    const copies = new Map();
    for (const slice of this.slices) {
      if (slice.kind !== "copy") continue;
      if (!copies.has(slice.track)) copies.set(slice.track, new Map());
      copies.get(slice.track).set(slice.start, slice);
    }
    const flows = new Map();
    for (const { ph, id, pid, tid = 0, ts } of events) {
      const slice = copies.get(this.#processes.get(pid)?.threads.get(tid))?.get(ts);
      if (slice) flows.set(id, { ...flows.get(id), [ph === "s" ? "from" : "to"]: slice });
    }
    this.flows = [...flows.values()].filter(({ from, to }) => from && to);
    for (const { from, to } of this.flows) {
      [from.partner, to.partner] = [to, from];
      from.transit = to.transit = Math.max(0, to.start + to.duration - from.start);
    }
  }
}
