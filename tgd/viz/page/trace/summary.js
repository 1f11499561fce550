// The summary of a trace: the bottleneck, and the time of each device, kernel and route.

import { element, markCurrent, table } from "../dom.js";
import { bytes, count, duration, figure, percent, plural } from "../format.js";
import { COLOURS } from "./model.js";

const STATES = {
  compute: "compute",
  transfer: "transfer",
  driver: "build and launch",
  peer: "waiting for a peer",
  client: "waiting for the client",
};

export const swatch = (colour) => element("i.swatch", { style: { background: colour } });
const named = (name) => element("span", { title: name }, name);

export function verdict({ summary, dropped }, trace) {
  const losses = Object.entries(dropped).filter(([, events]) => events);
  const warning = ([host, events]) =>
    element("p.error", `${trace.shortened(host)} dropped ${plural(events, "event")}, which the timeline lacks.`);
  return element("section.verdict", element("p", summary.bottleneck), losses.map(warning));
}

function deviceTimes({ devices, seconds }, trace) {
  const part = (device, state) => {
    const title = `${STATES[state]}: ${duration(1e6 * device[state])}, ${percent(device[state], seconds)}`;
    const share = device[state] / (seconds || 1);
    const style = { width: `${100 * share}%`, background: COLOURS[state] };
    return element("span", { title, style }, share > 0.07 && `${Math.round(100 * share)}%`);
  };
  const states = Object.keys(STATES);
  const bar = (device) => [
    named(trace.shortened(device.name)),
    element(
      "div.bar",
      states.map((state) => part(device, state)),
    ),
  ];
  const legend = states.map((state) => element("span", swatch(COLOURS[state]), STATES[state]));
  return element("div.devices", devices.flatMap(bar), element("div.legend", legend));
}

/** A kernel that several lines launch has a row for each of them beneath its own. */
function kernelRows(kernels) {
  return kernels.flatMap(({ name, lines, ...whole }) => {
    if (lines.length === 1) return [{ ...whole, name }];
    const beneath = lines.map((cost) => ({ ...cost, name, isLine: true }));
    return [{ ...whole, name, line: plural(lines.length, "line") }, ...beneath];
  });
}

function kernelTable(rows, total, trace, pick) {
  const title = ({ name, line, isLine }) =>
    isLine ? element("span.beneath", { title: line }, line) : [swatch(trace.kernelColour(name)), named(name)];
  const columns = [
    { title: "Kernel", style: "wide", cell: title },
    { title: "Line", style: "wide.lesser.faint.optional", cell: ({ line, isLine }) => !isLine && named(line) },
    { title: "Calls", style: "amount", cell: ({ calls }) => count(calls) },
    { title: "Time", style: "amount", cell: ({ seconds }) => duration(1e6 * seconds) },
    { title: "Share", style: "amount", cell: ({ seconds }) => percent(seconds, total) },
    { title: "GFLOP/s", style: "amount.optional", cell: ({ gflops }) => figure(gflops) },
    { title: "GB/s", style: "amount.optional", cell: ({ gbps }) => figure(gbps) },
  ];
  const action = (row) => () => pick(row.name, row.isLine ? row.line : undefined);
  return rows.length ? table(columns, rows, action) : element("p.empty", "No kernel ran.");
}

function routeTable(routes, trace) {
  const ends = ({ source, target }) => named(trace.shortened(`${source} to ${target}`));
  const mean = ({ seconds, transfers }) => duration((1e6 * seconds) / transfers);
  const columns = [
    { title: "Transfer", style: "wide", cell: ends },
    { title: "Count", style: "amount", cell: ({ transfers }) => count(transfers) },
    { title: "Bytes", style: "amount.optional", cell: (route) => bytes(route.bytes) },
    { title: "Sender to receiver, mean", style: "amount", cell: mean },
    { title: "GB/s", style: "amount.optional", cell: (route) => figure(route.bytes / (1e9 * route.seconds || 1)) },
  ];
  return routes.length > 0 && element("section.routes", table(columns, routes));
}

function clockNote(clocks, trace) {
  const clock = ({ host, offset_us, uncertainty_us }) =>
    `${trace.shortened(host)} ${duration(offset_us)} ± ${duration(uncertainty_us)}`;
  return (
    clocks.length > 0 && element("p.clocks.faint", `Clock offsets, corrected for: ${clocks.map(clock).join("; ")}`)
  );
}

export class Summary {
  /** `pick` hears of the kernel that is chosen, and of its line if the row is one's. */
  constructor({ summary, clocks }, trace, pick) {
    const total = summary.devices.reduce((sum, { compute }) => sum + compute, 0);
    this.rows = kernelRows(summary.kernels);
    this.table = kernelTable(this.rows, total, trace, pick);
    const costs = element("section.summary", deviceTimes(summary, trace), this.table);
    this.element = element("div.overview.scroll", costs, routeTable(summary.routes, trace), clockNote(clocks, trace));
  }

  /** Marks the row of a slice's kernel, or that of the `wanted` line if the slice is from there. */
  mark(slice, wanted) {
    const isOwn = ({ name }) => slice?.kind === "kernel" && name === slice.name;
    const isWanted = (row) => isOwn(row) && row.isLine && row.line === wanted && wanted === slice.args.line;
    const at = Math.max(this.rows.findIndex(isOwn), this.rows.findIndex(isWanted));
    markCurrent(this.table, this.table.tBodies?.[0].rows[at]);
  }
}
