// The view of a recording: the tracked calls, and tabs for what the chosen one did.

import { bindKeys, element, markCurrent } from "../dom.js";
import { count, plural } from "../format.js";
import { OPENCL, sourceView } from "../source.js";
import { GraphView } from "./graph.js";
import { Nodes } from "./nodes.js";
import { scheduleView } from "./schedule.js";
import { Stepper } from "./stepper.js";

const stepsOf = ({ rewrites }) => rewrites.reduce((sum, { steps }) => sum + steps.length, 0);
const titleOf = (call) => call.kernel ?? call.name;

export function showRecording({ calls, rules, nodes: table }, header, main) {
  if (!calls.length) {
    const advice = "Nothing was recorded: no function with @track_rewrites ran, and no new work was compiled.";
    return main.replaceChildren(element("p.empty", advice));
  }
  const nodes = new Nodes(table);
  const kernels = new Map(calls.flatMap(({ kernel }, at) => (kernel ? [[kernel, at]] : [])));
  // A kernel is compiled where a value is read, but the line that made it says more.
  for (const { name, origin } of calls.flatMap(({ items }) => items ?? []).reverse()) {
    if (kernels.has(name)) calls[kernels.get(name)].origin = origin;
  }
  const entries = calls.map(entry);
  const list = element("nav.calls.scroll", { "aria-label": "Calls" }, entries);
  const content = element("section.column");
  let current = {};

  function entry(call, at) {
    const note = `${call.items ? plural(call.items.length, "item") : plural(stepsOf(call), "step")} · ${call.origin}`;
    const kind = call.parent === null ? "button" : "button.nested";
    const name = element(call.error ? "span.error" : "span", titleOf(call));
    return element(kind, { title: titleOf(call), onclick: () => go(at) }, name, element("small", note));
  }

  /** The address holds the call and the tab, so that Back works. The tab stays the same where it can. */
  function go(at, tab = current.tab) {
    if (calls[at]) location.hash = `${at}/${encodeURIComponent(tab)}`;
  }

  function tabsOf(call) {
    const tabs = new Map();
    const openKernel = ({ name }) => go(kernels.get(name));
    if (call.items) tabs.set("schedule", () => scheduleView(call.items, openKernel));
    for (const { name, roots } of call.forms) {
      tabs.set(name, () => new GraphView(nodes.graph(roots), { focus: roots[0] }).element);
    }
    tabs.set("rewrites", () => {
      if (!call.rewrites.length) return element("p.empty", "It did not call graph_rewrite.");
      return (current.stepper = new Stepper(call.rewrites, rules, nodes)).element;
    });
    if (call.source) tabs.set("source", () => sourceView(call.source, OPENCL));
    return tabs;
  }

  function show() {
    const [position, wanted] = location.hash.slice(1).split("/");
    const at = /^\d+$/.test(position) && calls[position] ? Number(position) : 0;
    const [call, tabs] = [calls[at], tabsOf(calls[at])];
    const names = [...tabs.keys()];
    current = { at, tab: names.find((name) => encodeURIComponent(name) === wanted) ?? names[0] };
    const tab = (name) =>
      element("button", { role: "tab", "aria-selected": name === current.tab, onclick: () => go(at, name) }, name);
    content.replaceChildren(
      heading(call),
      element("div.tabs", { role: "tablist" }, names.map(tab)),
      tabs.get(current.tab)(),
    );
    markCurrent(list, entries[at]);
  }

  function filter({ target }) {
    const wanted = target.value.trim().toLowerCase();
    for (const entry of entries) entry.hidden = !entry.textContent.toLowerCase().includes(wanted);
  }

  function move(direction) {
    let at = current.at + direction;
    while (entries[at]?.hidden) at += direction;
    go(at);
  }

  bindKeys({
    ArrowUp: () => move(-1),
    ArrowDown: () => move(1),
    ArrowLeft: () => current.stepper?.step(-1),
    ArrowRight: () => current.stepper?.step(1),
  });
  const steps = calls.reduce((sum, call) => sum + stepsOf(call), 0);
  const schedules = calls.filter(({ items }) => items).length;
  const totals = `${plural(schedules, "schedule")} · ${plural(kernels.size, "kernel")} · ${count(steps)} rules fired`;
  const field = element("input.push", {
    type: "search",
    placeholder: "Find a kernel or a line",
    "aria-label": "Find",
    oninput: filter,
  });
  header.append(element("span.faint", totals), field);
  main.className = "recording";
  main.replaceChildren(list, content);
  addEventListener("hashchange", show);
  show();
}

function heading(call) {
  const options = call.options.map((option) => element("span.option.code", option));
  const failure = call.error && element("p.error", call.error);
  return element("div.heading", element("h2", titleOf(call)), element("span.faint", call.origin), options, failure);
}
