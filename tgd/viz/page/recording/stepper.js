// Steps through the rules that fired under one call, showing the graph before and after each.

import { element, keyHints, markCurrent, onKeys } from "../dom.js";
import { count, place, plural } from "../format.js";
import { PYTHON, sourceView } from "../source.js";
import { GraphView } from "./graph.js";

const [CONTEXT, MOST_NODES] = [10, 80]; // a change is shown with so many of its neighbours, within a limit
const HINTS = [
  ["← →", "step"],
  ["Wheel", "zoom"],
  ["Drag", "pan"],
];

export class Stepper {
  #at = 0;
  #open = null; // the rewrite whose steps are listed, and that list

  /** `moved` hears of each change of the `state`. Nothing is shown before `restore`. */
  constructor(rewrites, rules, nodes, moved) {
    Object.assign(this, { rules, nodes, moved });
    // A rewrite in which no rule fired is a stop too, when those are asked for.
    this.everyStop = rewrites.flatMap((rewrite) =>
      rewrite.steps.length ? rewrite.steps.map((_, index) => ({ rewrite, index })) : [{ rewrite, index: null }],
    );
    const idle = rewrites.filter(({ steps }) => !steps.length).length;
    this.isAllIdle = idle === rewrites.length;
    this.box = element("input", { type: "checkbox", onchange: () => this.#relist() });
    const choice = idle > 0 && element("label.faint", this.box, ` Show ${count(idle)} in which no rule fired`);
    const onkeydown = onKeys({ ArrowUp: () => this.step(-1), ArrowDown: () => this.step(1) });
    this.list = element("nav.steps.scroll", { "aria-label": "Rewrites", tabindex: -1, onkeydown });
    this.stage = element("div.stage.column");
    this.back = element("button", { onclick: () => this.step(-1) }, "← Back");
    this.next = element("button", { onclick: () => this.step(1) }, "Next →");
    this.progress = element("span.progress", { role: "status" });
    const controls = element(
      "div.controls",
      this.back,
      this.next,
      this.progress,
      element("span.push"),
      keyHints(HINTS),
    );
    const side = element("div.column.side", this.list, choice);
    this.element = element("div.stepper", side, element("div.column", controls, this.stage));
  }

  /** For the address: the step as the page counts it, and whether that count takes in the idle rewrites. */
  get state() {
    return { step: this.#at > 0 && this.#at + 1, idle: this.box.checked && !this.isAllIdle && 1 };
  }

  restore({ step, idle }) {
    this.box.checked = this.isAllIdle || Boolean(idle);
    this.#list(() => (this.stops[step - 1] ? step - 1 : 0));
  }

  step(direction) {
    if (this.stops[this.#at + direction]) this.#show(this.#at + direction);
  }

  #relist() {
    const current = this.stops[this.#at];
    this.#list(() => Math.max(0, this.stops.indexOf(current)));
  }

  /** `position` finds the stop to show, among the new ones. */
  #list(position) {
    this.stops = this.everyStop.filter(({ index }) => this.box.checked || index !== null);
    this.headings = new Map();
    this.stops.forEach(({ rewrite, index }, at) => {
      if (index) return;
      const note = element("small", `from ${rewrite.caller[2]} · ${plural(rewrite.steps.length, "step")}`);
      this.headings.set(rewrite, element("button.rewrite", { onclick: () => this.#show(at) }, rewrite.name, note));
    });
    this.list.replaceChildren(element("div", [...this.headings.values()]));
    this.#open = null;
    if (this.stops.length) this.#show(position());
    else this.stage.replaceChildren(element("p.empty", "No rule fired."));
  }

  #show(at) {
    this.#at = at;
    const { rewrite, index } = this.stops[at];
    if (this.#open?.rewrite !== rewrite) {
      if (this.#open?.steps.contains(document.activeElement)) this.list.focus(); // or the keys would leave the list
      this.#open?.steps.remove();
      const entry = ([rule], offset) =>
        element("button.step.code", { onclick: () => this.#show(at - index + offset) }, this.rules[rule].place[2]);
      this.#open = { rewrite, steps: element("div", rewrite.steps.map(entry)) };
      this.headings.get(rewrite).after(this.#open.steps);
    }
    markCurrent(this.list, index === null ? this.headings.get(rewrite) : this.#open.steps.children[index]);
    this.progress.textContent = `${count(at + 1)} of ${count(this.stops.length)}`;
    [this.back.disabled, this.next.disabled] = [at === 0, at === this.stops.length - 1];
    this.stage.replaceChildren(...(index === null ? this.#unchanged(rewrite) : this.#change(rewrite, index)));
    this.moved();
  }

  #caption(rewrite, ...lead) {
    const where = `${rewrite.name} at ${place(rewrite.place)}, called from ${place(rewrite.caller)}`;
    const failure = rewrite.after === null && element("span.error", "This rewrite raised.");
    return element("div.caption", lead, failure, element("span.faint.push", { title: rewrite.place[0] }, where));
  }

  #unchanged(rewrite) {
    const { before } = rewrite;
    return [
      new GraphView(this.nodes.graph([before]), { focus: before }).element,
      this.#caption(rewrite, "No rule fired."),
    ];
  }

  #change(rewrite, index) {
    const sides = this.nodes.step(rewrite, index).map(({ root, focus, changed }, isAfter) => {
      const [caption, mark] = isAfter ? ["After", "added"] : ["Before", "removed"];
      const graph = this.nodes.graph([root], focus);
      const limit = Math.min(MOST_NODES, [...changed].filter((node) => graph.has(node)).length + CONTEXT);
      const options = { focus: graph.has(focus) ? focus : root, changed, mark, caption, limit };
      return new GraphView(graph, options).element;
    });
    const { place: where, source } = this.rules[rewrite.steps[index][0]];
    const lead = [element("b.code", where[2]), element("span.faint", { title: where[0] }, place(where))];
    return [element("div.sides", sides), this.#caption(rewrite, ...lead), sourceView(source, PYTHON, where[1])];
  }
}
