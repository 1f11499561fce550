// What stands around the timeline: the verdict, the summary, and the details of a slice.

import { element, table } from "../dom.js";
import { bytes, count, duration, figure, moment, operations, percent, plural, withoutFolders } from "../format.js";
import { OPENCL, revealKernel, sourceView } from "../source.js";
import { COLOURS } from "./model.js";

const STATES = {
  compute: "compute",
  transfer: "transfer",
  driver: "build and launch",
  peer: "waiting for a peer",
  client: "waiting for the client",
};
const ARGUMENTS = new Map([
  ["line", ["Line", String]],
  ["bytes", ["Bytes", bytes]],
  ["operations", ["Operations", operations]],
  ["gflops", ["GFLOP/s", figure]],
  ["full_duration_us", ["Duration, with what others overlap", duration]],
  ["gbps", ["GB/s", figure]],
]);

const swatch = (colour) => element("i.swatch", { style: { background: colour } });
const named = (name) => element("span", { title: name }, name);

export function verdict({ summary, dropped }) {
  const losses = Object.entries(dropped).filter(([, events]) => events);
  const warning = ([host, events]) =>
    element("p.error", `${withoutFolders(host)} dropped ${plural(events, "event")}, which the timeline lacks.`);
  return element("section.verdict", element("p", withoutFolders(summary.bottleneck)), losses.map(warning));
}

function deviceTimes({ devices, seconds }) {
  const part = (device, state) => {
    const title = `${STATES[state]}: ${duration(1e6 * device[state])}, ${percent(device[state], seconds)}`;
    const share = device[state] / (seconds || 1);
    const style = { width: `${100 * share}%`, background: COLOURS[state] };
    return element("span", { title, style }, share > 0.07 && `${Math.round(100 * share)}%`);
  };
  const states = Object.keys(STATES);
  const bar = (device) => [
    named(withoutFolders(device.name)),
    element(
      "div.bar",
      states.map((state) => part(device, state)),
    ),
  ];
  const legend = states.map((state) => element("span", swatch(COLOURS[state]), STATES[state]));
  return element("div.devices", devices.flatMap(bar), element("div.legend", legend));
}

function kernelTable({ kernels }, trace, pick) {
  const total = trace.slices.reduce((sum, { kind, start, end }) => sum + (kind === "kernel" ? end - start : 0), 0);
  const columns = [
    { title: "Kernel", style: "wide", cell: ({ name }) => [swatch(trace.kernelColour(name)), named(name)] },
    { title: "Line", style: "wide.lesser.faint", cell: ({ line }) => named(String(line ?? "")) },
    { title: "Calls", style: "amount", cell: ({ calls }) => count(calls) },
    { title: "Time", style: "amount", cell: ({ seconds }) => duration(1e6 * seconds) },
    { title: "Share", style: "amount", cell: ({ seconds }) => percent(1e6 * seconds, total) },
    { title: "GFLOP/s", style: "amount", cell: ({ gflops }) => figure(gflops) },
    { title: "GB/s", style: "amount", cell: ({ gbps }) => figure(gbps) },
  ];
  return kernels.length ? table(columns, kernels, pick) : element("p.empty", "No kernel ran.");
}

function clockNote(clocks) {
  const clock = ({ host, offset_us, uncertainty_us }) =>
    `${withoutFolders(host)} ${duration(offset_us)} ± ${duration(uncertainty_us)}`;
  return (
    clocks.length > 0 && element("p.clocks.faint", `Clock offsets, corrected for: ${clocks.map(clock).join("; ")}`)
  );
}

/** `pick` hears of the kernel that is chosen. */
export function summaryPanel({ summary, clocks }, trace, pick) {
  return element("section.summary.scroll", deviceTimes(summary), kernelTable(summary, trace, pick), clockNote(clocks));
}

export class Details {
  element = element("section.details.column");
  #shown = {}; // the last source and its view: stepping through a program's kernels does not build it again

  /** `pick` hears of the other end of a transfer, when that is asked for. */
  constructor(sources, pick) {
    this.sources = new Map(Object.entries(sources));
    this.pick = pick;
    this.show(null);
  }

  show(slice) {
    if (!slice)
      return this.element.replaceChildren(element("p.empty", "Click an event or a kernel for its details and source."));
    const { name, colour, row, partner } = slice;
    const where = ({ track }) => `${track.process.name} · ${track.name}`;
    const title = element("h2", swatch(colour), name, element("span.faint", where(row)));
    const link =
      partner && element("button", { onclick: () => this.pick(partner) }, `Other end: ${where(partner.row)}`);
    this.element.replaceChildren(element("div.facts", title, element("dl", facts(slice)), link));
    const source = slice.kind === "kernel" && this.sources.get(name);
    if (!source) return;
    if (this.#shown.source !== source) this.#shown = { source, view: sourceView(source, OPENCL) };
    revealKernel(this.element.appendChild(this.#shown.view), name);
  }
}

function facts({ start, end, args }) {
  const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const described = Object.entries(args).map(([key, value]) => {
    const [title, format] = ARGUMENTS.get(key) ?? [key, plain];
    return [title, format(value)];
  });
  return [["Duration", duration(end - start)], ["Start", moment(start, 1)], ...described]
    .filter(([, text]) => text)
    .map(([title, text]) => element("div", element("dt", title), element("dd", text)));
}
