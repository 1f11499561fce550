// The view of a trace: ties the timeline to the search, the summary and the details.

import { bindKeys, element, keyHints, markCurrent, onDrag } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { Trace } from "./model.js";
import { Details, summaryPanel, verdict } from "./panels.js";
import { Timeline } from "./timeline.js";

const HINTS = [
  ["Wheel", "zoom"],
  ["Drag", "pan"],
  ["Shift+drag", "measure"],
  ["← →", "step"],
  ["F", "focus"],
  ["0", "all"],
];

export function showTrace(file, header, main) {
  const trace = new Trace(file);
  const timeline = new Timeline(trace, select);
  const details = new Details(file.tgd.sources, select);
  const summary = summaryPanel(file.tgd, trace, pickKernel);
  const tally = element("span.tally.faint", { role: "status" });
  const field = element("input", { type: "search", placeholder: "Find a name or a line", "aria-label": "Find" });
  let matches = [];

  function select(slice) {
    timeline.select(slice);
    details.show(slice);
    const rank = file.tgd.summary.kernels.findIndex(({ name }) => name === slice?.name);
    markCurrent(summary, summary.querySelector("tbody")?.rows[rank]);
  }

  function search(text) {
    field.value = text;
    matches = trace.search(text.trim());
    const time = matches.reduce((sum, { start, end }) => sum + end - start, 0);
    tally.textContent = text.trim() && `${count(matches.length)} found, ${duration(time)}`;
    timeline.redraw();
  }

  function selectMatch(direction) {
    const at = matches.indexOf(timeline.selected);
    const distance = ({ start }) => Math.abs(start - (timeline.start + timeline.end) / 2);
    if (at >= 0) select(matches.at((at + direction) % matches.length));
    else if (matches.length) select(matches.reduce((a, b) => (distance(b) < distance(a) ? b : a)));
  }

  function pickKernel({ name }) {
    search(name);
    matches = matches.filter((slice) => slice.name === name);
    selectMatch(1);
  }

  function step(direction) {
    const { selected } = timeline;
    if (selected) select(selected.row.slices[selected.index + direction] ?? selected);
    else timeline.pan(0.2 * direction);
  }

  field.addEventListener("input", () => search(field.value));
  field.addEventListener("keydown", ({ key, shiftKey }) => key === "Enter" && selectMatch(shiftKey ? -1 : 1));
  bindKeys({
    w: () => timeline.zoom(1.5),
    s: () => timeline.zoom(1 / 1.5),
    a: () => timeline.pan(-0.2),
    d: () => timeline.pan(0.2),
    f: () => timeline.selected && timeline.zoomTo(timeline.selected),
    0: () => timeline.showAll(),
    "/": () => field.focus(),
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    Escape() {
      search("");
      select(null);
    },
  });

  const button = (text, title, onclick) => element("button", { title, "aria-label": title, onclick }, text);
  header.append(
    element("span.faint", `${duration(trace.end)} · ${plural(trace.slices.length, "event")}`),
    element("span.push"),
    tally,
    field,
    button("−", "Zoom out", () => timeline.zoom(1 / 2)),
    button("+", "Zoom in", () => timeline.zoom(2)),
    button("All", "Show all", () => timeline.showAll()),
  );
  main.className = "trace column";
  main.replaceChildren(
    verdict(file.tgd),
    timeline.element,
    divider(timeline.element),
    element("div.panels", summary, details.element),
  );
}

/** Dragging it changes the height of what is above. */
function divider(above) {
  const bar = element("div.divider", keyHints(HINTS));
  onDrag(bar, () => {
    const height = above.offsetHeight;
    const move = (_, dy) => Object.assign(above.style, { height: `${Math.max(60, height + dy)}px`, maxHeight: "75%" });
    return { move, end() {} };
  });
  return bar;
}
