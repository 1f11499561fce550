// Draws a graph, with sources above their users. Of a large one, it draws the part around a node.

import { element, onDrag, svg, wheelZoom } from "../dom.js";
import { count, shortened } from "../format.js";
import { Graph, layout } from "../vendor/dagre/dagre.esm.js";

const [CHARACTER, LINE, PADDING, LONGEST] = [6.7, 14, 8, 34];
const READABLE = 0.8; // the least scale at which a graph opens
const MOST_NODES = 600; // a layout of more takes too long

/** The `limit` nodes nearest to `centre`, and those of them that have neighbours beyond. */
function neighbourhood(graph, centre, limit) {
  if (graph.size <= limit) return { shown: new Set(graph.keys()), fringe: new Set() };
  const neighbours = new Map([...graph].map(([id, { sources }]) => [id, [...sources]]));
  for (const [id, { sources }] of graph) for (const source of sources) neighbours.get(source).push(id);
  const [shown, fringe] = [new Set([centre]), new Set()];
  for (const id of shown) {
    // A node that very many use would otherwise fill the picture with them.
    const unseen = neighbours.get(id).filter((other) => !shown.has(other));
    const room = Math.min(id === centre ? limit / 2 : 8, limit - shown.size);
    for (const other of unseen.slice(0, room)) shown.add(other);
  }
  for (const id of shown) if (neighbours.get(id).some((other) => !shown.has(other))) fringe.add(id);
  return { shown, fringe };
}

function place(graph, shown) {
  const placed = new Graph().setGraph({ nodesep: 14, ranksep: 30, edgesep: 8, marginx: 20, marginy: 20 });
  for (const id of shown) {
    const { title, lines } = graph.get(id);
    const texts = [title, ...lines].map((text) => shortened(text, LONGEST));
    const width = Math.max(...texts.map((text) => text.length)) * CHARACTER + 2 * PADDING;
    placed.setNode(`${id}`, { texts, width, height: texts.length * LINE + PADDING });
  }
  for (const id of shown) {
    for (const source of graph.get(id).sources) if (shown.has(source)) placed.setEdge(`${source}`, `${id}`, {});
  }
  layout(placed);
  return placed;
}

/** An edge ends at the place of its operand along the user's top, so their order can be read. */
function edgePath(placed, source, user, share) {
  const [from, to] = [placed.node(`${source}`), placed.node(`${user}`)];
  const { points } = placed.edge(`${source}`, `${user}`);
  const bends = points.length > 3 ? points.slice(1, -1) : [];
  const end = { x: to.x + to.width * (share - 0.5), y: to.y - to.height / 2 };
  let last = { x: from.x, y: from.y + from.height / 2 };
  let path = `M${last.x},${last.y}`;
  for (const { x, y } of [...bends, end]) {
    path += `C${last.x},${(last.y + y) / 2} ${x},${(last.y + y) / 2} ${x},${y}`;
    last = { x, y };
  }
  return `${path}m-2.5,-4l2.5,4l2.5,-4`;
}

export class GraphView {
  #view = { x: 0, y: 0, scale: 1 };

  /**
   * `graph` maps numbers to `{title, lines, tone, sources}`. The `changed` nodes get the class `mark`, and `pick` hears
   * of a node that is clicked.
   */
  constructor(graph, { focus, changed = new Set(), mark, pick, limit = 150, caption }) {
    Object.assign(this, { graph, changed, mark, pick, limit });
    this.stage = svg("g");
    this.note = element("span.note.faint", { title: "Click a dashed node to move there" });
    const picture = svg("svg", this.stage);
    this.more = element("button", { hidden: "", onclick: () => this.#widen() }, "More");
    const fit = element("button", { onclick: () => this.#frame(null, 0) }, "Fit");
    this.element = element(
      "div.graph",
      picture,
      element("div.overlay", caption && element("h3", caption), this.note, this.more, fit),
    );
    this.#listen(picture);
    if (graph.size) this.#draw(focus);
    const firstSize = new ResizeObserver(() => {
      firstSize.disconnect();
      this.#frame(focus, READABLE);
    });
    firstSize.observe(this.element);
  }

  #draw(centre) {
    const { graph } = this;
    const { shown, fringe } = neighbourhood(graph, centre, this.limit);
    this.placed = place(graph, shown);
    Object.assign(this, { centre, fringe });
    const isPart = shown.size < graph.size;
    this.note.textContent = isPart ? `${shown.size} of ${count(graph.size)} nodes` : "";
    this.more.hidden = !isPart || this.limit >= MOST_NODES;
    const edges = [...shown].flatMap((user) =>
      graph.get(user).sources.map((source, at, { length }) => {
        if (!shown.has(source)) return null;
        const d = edgePath(this.placed, source, user, (at + 1) / (length + 1));
        return svg("path.edge", { d, "data-from": source, "data-to": user });
      }),
    );
    this.stage.replaceChildren(
      svg("g", edges),
      svg(
        "g",
        [...shown].map((id) => this.#node(id)),
      ),
    );
  }

  #node(id) {
    const { title, lines, tone } = this.graph.get(id);
    const { x, y, width, height, texts } = this.placed.node(`${id}`);
    const classes = ["g", "node", tone, this.changed.has(id) && this.mark, this.fringe.has(id) && "fringe"];
    const light = (isOn) => () => {
      const edges = this.stage.querySelectorAll(`[data-from="${id}"], [data-to="${id}"]`);
      for (const edge of edges) edge.classList.toggle("lit", isOn);
    };
    return svg(
      classes.filter(Boolean).join("."),
      { "data-node": id, transform: `translate(${x},${y - height / 2})` },
      { onpointerenter: light(true), onpointerleave: light(false) },
      svg("title", [title, ...lines].join("\n")),
      svg("rect", { x: -width / 2, width, height, rx: 5 }),
      texts.map((text, at) => svg("text", { y: (at + 1) * LINE }, text)),
    );
  }

  /** Shows all of the graph if that takes no scale under `least`, and otherwise the part around `focus`. */
  #frame(focus, least) {
    if (!this.placed) return;
    const { clientWidth, clientHeight } = this.element;
    const whole = this.placed.graph();
    const scale = Math.max(least, Math.min(1.1, clientWidth / whole.width, (clientHeight - 24) / whole.height));
    const centre = this.placed.node(`${focus}`) ?? { x: 0, y: 0 };
    const offset = (room, size, at) =>
      size * scale <= room
        ? (room - size * scale) / 2
        : Math.min(0, Math.max(room - size * scale, room / 2 - at * scale));
    this.#move(
      offset(clientWidth, whole.width, centre.x),
      24 + offset(clientHeight - 24, whole.height, centre.y),
      scale,
    );
  }

  #move(x, y, scale) {
    this.#view = { x, y, scale };
    this.stage.setAttribute("transform", `translate(${x},${y}) scale(${scale})`);
  }

  #widen() {
    this.limit = Math.min(MOST_NODES, 3 * this.limit);
    this.#draw(this.centre);
    this.#frame(this.centre, READABLE);
  }

  #click(id) {
    if (!this.fringe.has(id)) return this.pick?.(id);
    this.#draw(id);
    this.#frame(id, READABLE);
  }

  #listen(picture) {
    onDrag(picture, ({ target }) => {
      const [{ x, y, scale }, node] = [this.#view, target.closest(".node")];
      const end = (hasMoved) => !hasMoved && node && this.#click(Number(node.dataset.node));
      return { move: (dx, dy) => this.#move(x + dx, y + dy, scale), end };
    });
    const turn = (event) => {
      event.preventDefault();
      const [{ x, y, scale }, { left, top }] = [this.#view, picture.getBoundingClientRect()];
      const factor = Math.max(0.02, Math.min(4, scale * wheelZoom(event))) / scale;
      const [aboutX, aboutY] = [event.clientX - left, event.clientY - top];
      this.#move(aboutX - (aboutX - x) * factor, aboutY - (aboutY - y) * factor, scale * factor);
    };
    picture.addEventListener("wheel", turn, { passive: false });
  }
}
