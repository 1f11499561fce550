// The details of the chosen slice, and a kernel's source.

import { element } from "../dom.js";
import { bytes, duration, figure, moment, operations } from "../format.js";
import { C, revealKernel, sourceView } from "../source.js";
import { swatch } from "./summary.js";

const ARGUMENTS = new Map([
  ["line", ["Line", String]],
  ["bytes", ["Bytes", bytes]],
  ["operations", ["Operations", operations]],
  ["gflops", ["GFLOP/s", figure]],
  ["gbps", ["GB/s", figure]],
  ["overlap_us", ["Began earlier, beside the call before, by", duration]],
]);
const NOT_OF_COPIES = ["operations", "gflops", "full_duration_us"];

export class Details {
  element = element("section.details.column");
  #shown = {}; // the last source and its view: stepping through a program's kernels does not build it again

  /** `pick` hears of the other end of a transfer, when that is asked for. */
  constructor(sources, pick) {
    this.sources = new Map(Object.entries(sources));
    this.pick = pick;
  }

  show(slice) {
    if (!slice)
      return this.element.replaceChildren(element("p.empty", "Click an event or a kernel for its details and source."));
    const { name, colour, partner } = slice;
    const where = ({ track }) => `${track.process.name} · ${track.name}`;
    const title = element("h2", swatch(colour), name, element("span.faint", where(slice)));
    const link = partner && element("button", { onclick: () => this.pick(partner) }, `Other end: ${where(partner)}`);
    this.element.replaceChildren(element("div.facts", title, element("dl", facts(slice)), link));
    const source = slice.kind === "kernel" && this.sources.get(name);
    if (!source) return;
    if (this.#shown.source !== source) this.#shown = { source, view: sourceView(source, C) };
    revealKernel(this.element.appendChild(this.#shown.view), name);
  }
}

function facts(slice) {
  const plain = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  const described = Object.entries(slice.args)
    .filter(([key]) => slice.kind !== "copy" || !NOT_OF_COPIES.includes(key))
    .map(([key, value]) => {
      const [title, format] = ARGUMENTS.get(key) ?? [key, plain];
      return [title, format(value)];
    });
  const times = [
    ["Duration", duration(slice.duration)],
    ["Sender to receiver", slice.partner && duration(slice.transit)],
    ["Start", moment(slice.start, 1)],
  ];
  return [...times, ...described]
    .filter(([, text]) => text)
    .map(([title, text]) => element("div", element("dt", title), element("dd", text)));
}
