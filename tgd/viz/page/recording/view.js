// The view of a recording: the tracked calls, and tabs for what the chosen one did.

import { followAddress, positionIn, writeAddress } from "../address.js";
import { bindKeys, element, markCurrent, searchField } from "../dom.js";
import { count, plural } from "../format.js";
import { C, revealKernel, sourceView } from "../source.js";
import { GraphView } from "./graph.js";
import { Nodes } from "./nodes.js";
import { scheduleView } from "./schedule.js";
import { Stepper } from "./stepper.js";

const stepsOf = ({ rewrites }) => rewrites.reduce((sum, { steps }) => sum + steps.length, 0);
const titleOf = (call) => call.kernel ?? call.name;
const CACHED = "It was compiled before the recording began. To see its passes, record the whole program with TGD_VIZ.";

/**
 * Adds a call for each kernel that a schedule uses and the recording did not compile. Returns the position of each
 * kernel's call, and those of all calls as they are listed.
 */
function index(calls, cached) {
  const kernels = new Map(calls.flatMap(({ kernel }, at) => (kernel ? [[kernel, at]] : [])));
  const [order, placed] = [[], new Set()];
  [...calls].forEach(({ items }, parent) => {
    order.push(parent);
    for (const { kind, name, origin } of items ?? []) {
      if (kind !== "kernel" || placed.has(name)) continue;
      if (!kernels.has(name)) {
        order.push(calls.length);
        kernels.set(name, calls.length);
        const source = cached.get(name);
        calls.push({ kernel: name, parent, source, isCached: true, rewrites: [], forms: [], options: [] });
      }
      // A kernel is compiled where a value is read, but the line that made it says more.
      calls[kernels.get(name)].origin = origin;
      placed.add(name);
    }
  });
  return { kernels, order };
}

export function showRecording({ calls, rules, nodes: table, cached = {} }, header, main) {
  if (!calls.length) {
    const advice = "Nothing was recorded: no function with @track_rewrites ran, and no new work was compiled.";
    return main.replaceChildren(element("p.empty", advice));
  }
  const nodes = new Nodes(table);
  const { kernels, order } = index(calls, new Map(Object.entries(cached)));
  const entries = calls.map(entry);
  const listed = order.map((at) => entries[at]);
  const list = element("nav.calls.scroll", { "aria-label": "Calls" }, listed);
  const content = element("section.call.column");
  const field = searchField("Find a kernel or a line", search, openMatch);
  let current = {};

  function entry(call, at) {
    const work = call.items ? plural(call.items.length, "item") : plural(stepsOf(call), "step");
    const note = element("small", `${call.isCached ? "cached" : work} · ${call.origin}`);
    const kind = call.parent === null ? "button" : "button.nested";
    const name = element(call.error ? "span.error" : "span", titleOf(call));
    return element(kind, { title: titleOf(call), onclick: () => go(at) }, name, note);
  }

  function save(isNew) {
    const { at, tab, stepper } = current;
    writeAddress({ place: `${at}/${encodeURIComponent(tab)}`, ...stepper?.state, find: field.value }, isNew);
  }

  function restore({ place, find = "", ...step }) {
    const [position, tab] = place.split("/");
    filter((field.value = find));
    show(Math.max(0, positionIn(calls, position)), (name) => encodeURIComponent(name) === tab, step);
  }

  /** Back returns from there. The tab stays the same where it can. */
  function go(at, tab = current.tab) {
    if (at === undefined || (at === current.at && tab === current.tab)) return;
    show(at, (name) => name === tab, {});
    save(true);
  }

  function tabsOf(call, step) {
    const tabs = new Map();
    const attach = (name, view) => tabs.set(name, () => content.append(view()));
    if (call.items) attach("schedule", () => scheduleView(call.items, (name) => go(kernels.get(name))));
    for (const { name, roots } of call.forms) {
      attach(name, () => new GraphView(nodes.graph(roots), { focus: roots[0] }).element);
    }
    if (call.rewrites.length) {
      tabs.set("rewrites", () => {
        const stepper = new Stepper(call.rewrites, rules, nodes, () => current.stepper && save());
        content.append(stepper.element);
        stepper.restore(step);
        current.stepper = stepper;
      });
    } else if (!call.isCached) attach("rewrites", () => element("p.empty", "It did not call graph_rewrite."));
    if (call.source) {
      tabs.set("source", () => revealKernel(content.appendChild(sourceView(call.source, C)), call.kernel));
    } else if (call.isCached) attach("source", () => element("p.empty", "This recording does not have its source."));
    return tabs;
  }

  function show(at, isWanted, step) {
    const tabs = tabsOf(calls[at], step);
    const names = [...tabs.keys()];
    current = { at, tab: names.find(isWanted) ?? names[0] };
    const tab = (name) =>
      element("button", { role: "tab", "aria-selected": name === current.tab, onclick: () => go(at, name) }, name);
    content.replaceChildren(heading(calls[at]), element("div.tabs", { role: "tablist" }, names.map(tab)));
    tabs.get(current.tab)();
    markCurrent(list, entries[at]);
  }

  function filter(text) {
    const wanted = text.trim().toLowerCase();
    for (const entry of entries) entry.hidden = !entry.textContent.toLowerCase().includes(wanted);
  }

  function search(text) {
    filter(text);
    save();
  }

  function openMatch() {
    const at = [current.at, ...order].find((position) => !entries[position].hidden);
    go(at);
    return at !== undefined;
  }

  function move(direction) {
    let place = order.indexOf(current.at) + direction;
    while (listed[place]?.hidden) place += direction;
    go(order[place]);
  }

  bindKeys({
    ArrowUp: () => move(-1),
    ArrowDown: () => move(1),
    ArrowLeft: () => current.stepper?.step(-1),
    ArrowRight: () => current.stepper?.step(1),
    "/": () => field.focus(),
    Escape: () => search((field.value = "")),
  });
  const steps = calls.reduce((sum, call) => sum + stepsOf(call), 0);
  const schedules = calls.filter(({ items }) => items).length;
  const totals = `${plural(schedules, "schedule")} · ${plural(kernels.size, "kernel")} · ${count(steps)} rules fired`;
  header.append(element("span.totals.faint", totals), element("div.tools", field));
  main.className = "recording";
  main.replaceChildren(list, content);
  followAddress(restore);
}

function heading(call) {
  const options = call.options.map((option) => element("span.option.code", option));
  const note = call.error ? element("p.error", call.error) : call.isCached && element("p.faint", CACHED);
  return element("div.heading", element("h2", titleOf(call)), element("span.faint", call.origin), options, note);
}
