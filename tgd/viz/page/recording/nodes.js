// A recording's nodes, and the graphs that they make at each step of a rewrite.

import { withoutFolders } from "../format.js";

const BRIEF = 8; // an argument that is no longer stands beside its op
// Any other op is drawn plain, so the compiler can gain ops without a change here.
const TONES = {
  memory: "BUFFER EMPTY PARAM SCRATCH LOAD STORE AFTER PREFETCH",
  loop: "RANGE END REDUCE FOLD GROUP SINK",
  shape: "RESHAPE EXPAND PERMUTE SLICE PAD WINDOW UNWINDOW VECTOR LANES CAST BITCAST",
  transfer: "COPY SHARD JOIN",
};
const TONE_OF = new Map(Object.entries(TONES).flatMap(([tone, ops]) => ops.split(" ").map((op) => [op, tone])));

export class Nodes {
  #numbers = null;

  /** Each node is `[op, dtype, arg, sources]`, and is known by its position. */
  constructor(table) {
    this.table = table;
  }

  sources(node) {
    return this.table[node][3];
  }

  under(roots) {
    const found = new Set(roots);
    for (const node of found) for (const source of this.sources(node)) found.add(source);
    return found;
  }

  /** What a GraphView draws. A constant is folded into its users' labels, unless it is a root or the `focus`. */
  graph(roots, focus) {
    const isFolded = (node) => this.table[node][0] === "CONST" && node !== focus && !roots.includes(node);
    const graph = new Map();
    for (const node of this.under(roots)) {
      if (isFolded(node)) continue;
      const [op, dtype, arg, sources] = this.table[node];
      const operands = sources.map((source) => (isFolded(source) ? this.table[source][2] : "•"));
      const isBrief = arg.length <= BRIEF || op === "CONST";
      const name = isBrief && arg ? `${op} ${arg}` : op;
      const title = sources.some(isFolded) ? `${name} (${operands.join(", ")})` : name;
      const lines = [!isBrief && withoutFolders(arg), dtype !== "void" && dtype].filter(Boolean);
      graph.set(node, { title, lines, tone: TONE_OF.get(op), sources: sources.filter((source) => !isFolded(source)) });
    }
    return graph;
  }

  /**
   * The whole graph before and after a step. Each side has its `root`, the `focus` that the rule matched or gave, and
   * the nodes under that which the other side's focus lacks.
   */
  step({ before, steps, reused }, index) {
    const replaced = new Map([...reused, ...steps.slice(0, index).map(([, from, to]) => [from, to])]);
    const [, from, to] = steps[index];
    const old = { root: this.#replace(before, replaced), focus: from };
    replaced.set(from, to);
    const fresh = { root: this.#replace(before, replaced), focus: this.#replace(to, replaced) };
    const [underOld, underFresh] = [this.under([old.focus]), this.under([fresh.focus])];
    old.changed = new Set([old.focus, ...[...underOld].filter((node) => !underFresh.has(node))]);
    fresh.changed = new Set([fresh.focus, ...[...underFresh].filter((node) => !underOld.has(node))]);
    return [old, fresh];
  }

  /** Replaces until nothing is left to. A node that is met within its own replacement stays, so endless rules end. */
  #replace(root, replaced) {
    const [done, open, stack] = [new Map(), new Set(), [root]];
    const final = (node) => done.get(node) ?? node;
    const isWaiting = (node) => !done.has(node) && !open.has(node);
    while (stack.length) {
      const node = stack.at(-1);
      open.add(node);
      const waiting = replaced.has(node) ? [] : this.sources(node).filter(isWaiting);
      if (waiting.length) {
        stack.push(waiting[0]);
        continue;
      }
      const rebuilt = replaced.has(node) ? node : this.#withSources(node, this.sources(node).map(final));
      const next = replaced.get(rebuilt);
      if (next !== undefined && isWaiting(next)) stack.push(next);
      else done.set(stack.pop(), next === undefined ? rebuilt : final(next));
    }
    return done.get(root);
  }

  #withSources(node, sources) {
    if (sources.every((source, at) => source === this.sources(node)[at])) return node;
    this.#numbers ??= new Map(this.table.map((entry, number) => [JSON.stringify(entry), number]));
    const entry = this.table[node].with(3, sources);
    const key = JSON.stringify(entry);
    if (!this.#numbers.has(key)) this.#numbers.set(key, this.table.push(entry) - 1);
    return this.#numbers.get(key);
  }
}
