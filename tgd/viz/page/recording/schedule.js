// A schedule: its items in order, beside the graph of which needs which.

import { element, table } from "../dom.js";
import { bytes, operations, withoutFolders } from "../format.js";
import { GraphView } from "./graph.js";

/** `open` hears of the kernel that is chosen. */
export function scheduleView(items, open) {
  if (!items.length) return element("p.empty", "There was nothing to run.");
  const titled = (text) => element("span", { title: text }, text);
  const columns = [
    { title: "#", style: "amount.faint", cell: (_, index) => index + 1 },
    { title: "Item", style: "code", cell: ({ name }) => name },
    { title: "Device", style: "wide", cell: ({ device }) => titled(withoutFolders(device)) },
    { title: "Line", style: "wide.faint.optional", cell: ({ origin }) => titled(origin) },
    { title: "Operations", style: "amount.optional", cell: (item) => operations(item.operations) || "varies" },
    { title: "Bytes", style: "amount", cell: (item) => bytes(item.bytes) || "varies" },
  ];
  const node = ({ kind, name, origin, needs }, index) => [
    index,
    {
      title: `${index + 1}. ${name}`,
      lines: [origin],
      tone: kind === "kernel" ? "memory" : "transfer",
      sources: needs,
    },
  ];
  const action = ({ kind, name }) => kind === "kernel" && (() => open(name));
  const pick = (index) => items[index].kind === "kernel" && open(items[index].name);
  const graph = new GraphView(new Map(items.map(node)), { focus: 0, limit: 60, pick });
  return element("div.schedule", element("div.scroll", table(columns, items, action)), graph.element);
}
