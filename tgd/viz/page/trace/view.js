// The view of a trace: ties the timeline to the search, the summary, the details and the address.

import { followAddress, positionIn, writeAddress } from "../address.js";
import { bindKeys, element, keyHints, onDrag, searchField } from "../dom.js";
import { count, duration, plural } from "../format.js";
import { Details } from "./details.js";
import { Trace } from "./model.js";
import { Summary, verdict } from "./summary.js";
import { Timeline } from "./timeline.js";

const HINTS = [
  ["Wheel", "zoom"],
  ["Drag", "pan"],
  ["Shift+drag", "measure"],
  ["← →", "step"],
  ["Enter", "next match"],
  ["F", "focus"],
  ["0", "all"],
];

export function showTrace(file, header, main) {
  const trace = new Trace(file);
  const timeline = new Timeline(trace, select, save);
  const details = new Details(file.tgd.sources, select);
  const summary = new Summary(file.tgd, trace, pickRow);
  const tally = element("span.tally.faint", { role: "status" });
  const field = searchField("Find a name or a line", (find) => search({ find }), zoomToMatch);
  let [query, matches, isRestoring] = [{}, [], false];

  function save() {
    const { start, end, total, selected } = timeline;
    const place = end - start < total ? `${start.toFixed(3)},${end.toFixed(3)}` : "";
    if (!isRestoring) writeAddress({ place, ...query, event: selected?.number });
  }

  function restore({ place, find, kernel, line, event }) {
    isRestoring = true;
    const [start, end] = place.split(",").map(Number);
    field.value = kernel ?? find ?? "";
    search(kernel ? { kernel, line } : { find });
    select(trace.slices[positionIn(trace.slices, event)] ?? null);
    if (end > start && Number.isFinite(end - start)) timeline.show(start, end);
    else timeline.showAll();
    isRestoring = false;
  }

  function select(slice) {
    timeline.select(slice);
    details.show(slice);
    summary.mark(slice, query.line);
    save();
  }

  function search(wanted) {
    [query, matches] = [wanted, trace.search(wanted)];
    const time = matches.reduce((sum, slice) => sum + slice.duration, 0);
    tally.textContent = query.kernel || query.find?.trim() ? `${count(matches.length)} found, ${duration(time)}` : "";
    timeline.redraw();
    save();
  }

  function selectMatch(direction) {
    const at = matches.indexOf(timeline.selected);
    const distance = ({ start }) => Math.abs(start - (timeline.start + timeline.end) / 2);
    if (at >= 0) select(matches.at((at + direction) % matches.length));
    else if (matches.length) select(matches.reduce((a, b) => (distance(b) < distance(a) ? b : a)));
  }

  function zoomToMatch({ shiftKey }) {
    if (!matches.length) return false;
    selectMatch(shiftKey ? -1 : 1);
    timeline.zoomTo(timeline.selected);
    return true;
  }

  function pickRow(kernel, line) {
    field.value = kernel;
    search({ kernel, line });
    selectMatch(1);
  }

  function step(direction) {
    const { selected } = timeline;
    if (selected) select(selected.track.slices[selected.index + direction] ?? selected);
    else timeline.pan(0.2 * direction);
  }

  bindKeys({
    w: () => timeline.zoom(1.5),
    s: () => timeline.zoom(1 / 1.5),
    a: () => timeline.pan(-0.2),
    d: () => timeline.pan(0.2),
    f: () => timeline.selected && timeline.zoomTo(timeline.selected),
    0: () => timeline.showAll(),
    "/": () => field.focus(),
    Enter: zoomToMatch,
    ArrowLeft: () => step(-1),
    ArrowRight: () => step(1),
    Escape() {
      field.value = "";
      search({});
      select(null);
    },
  });

  const button = (text, title, onclick) => element("button", { title, "aria-label": title, onclick }, text);
  header.append(
    element("span.totals.faint", `${duration(trace.end)} · ${plural(trace.slices.length, "event")}`),
    element(
      "div.tools",
      tally,
      field,
      button("−", "Zoom out", () => timeline.zoom(1 / 2)),
      button("+", "Zoom in", () => timeline.zoom(2)),
      button("All", "Show all", () => timeline.showAll()),
    ),
  );
  main.className = "trace column";
  main.replaceChildren(
    verdict(file.tgd, trace),
    timeline.element,
    divider(timeline.element),
    element("div.panels", summary.element, details.element),
  );
  followAddress(restore);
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
