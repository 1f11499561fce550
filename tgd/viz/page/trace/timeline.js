// The timeline: its lanes, the stretch of time on show, and the pointer.

import { element, onDrag, wheelZoom } from "../dom.js";
import { bytes, duration, moment } from "../format.js";
import { firstAbove } from "./model.js";
import { Painter, ROW, RULER } from "./painter.js";

const [HEADING, MEMORY] = [24, 40];
const SHORTEST = 0.1; // microseconds across the screen

/** From the top down: a heading for each process, its tracks, and its memory. */
function layOut(trace) {
  const lanes = [];
  let top = RULER;
  const add = (height, kind, contents, shown) => {
    const label = element(`div.${kind}`, { title: contents[0], style: { height: `${height}px` } }, contents);
    lanes.push({ top, height, label, ...shown });
    top += height;
  };
  for (const { name, tracks, memory } of trace.processes) {
    add(HEADING, "process", [name]);
    for (const track of tracks) {
      track.top = top;
      add(ROW * Math.max(1, track.rows.length), "track", [track.name], { track });
    }
    if (memory) add(MEMORY, "memory", ["MEMORY", element("small", `peak ${bytes(memory.peak)}`)], { memory });
  }
  return lanes;
}

export class Timeline {
  start = 0;
  end;
  selected = null;
  #hovered = null;
  #range = null; // the pixels that a drag with Shift has covered
  #isDue = false;
  #moved;

  /** `pick` hears of the slice that is clicked, or null, and `moved` of a change of the stretch on show. */
  constructor(trace, pick, moved) {
    this.#moved = moved;
    this.trace = trace;
    this.end = this.total = Math.max(trace.end, SHORTEST);
    this.lanes = layOut(trace);
    this.canvas = element("canvas", { role: "img", "aria-label": "Timeline" });
    this.tooltip = element("div.tooltip", { hidden: "" });
    this.span = element("div.span", { style: { height: `${RULER}px` } });
    const labels = element(
      "div.labels",
      this.span,
      this.lanes.map(({ label }) => label),
    );
    this.element = element("section.timeline", { onscroll: () => this.redraw() }, labels, this.canvas, this.tooltip);
    this.#listen(pick);
  }

  show(start, end) {
    const span = Math.max(SHORTEST, Math.min(this.total, end - start));
    this.start = Math.max(0, Math.min(start, this.total - span));
    this.end = this.start + span;
    this.span.textContent = `${duration(span)} in view`;
    this.tooltip.hidden = true;
    this.redraw();
    this.#moved();
  }

  showAll() {
    this.show(0, this.total);
  }

  zoom(factor, about = (this.start + this.end) / 2) {
    factor = Math.min(factor, (this.end - this.start) / SHORTEST);
    this.show(about - (about - this.start) / factor, about + (this.end - about) / factor);
  }

  /** By a share of what is in view. */
  pan(share) {
    const shift = share * (this.end - this.start);
    this.show(this.start + shift, this.end + shift);
  }

  zoomTo({ start, duration }) {
    const margin = Math.max(duration, SHORTEST);
    this.show(start - margin, start + duration + margin);
  }

  /** Outlines a slice, and brings it into view. */
  select(slice) {
    this.selected = slice;
    this.redraw();
    if (!slice) return;
    if (slice.end < this.start || slice.start > this.end)
      this.pan((slice.start - this.start) / (this.end - this.start) - 0.5);
    const { scrollTop, clientHeight } = this.element;
    const top = slice.track.top + slice.row.depth * ROW;
    if (top < scrollTop + RULER || top + ROW > scrollTop + clientHeight)
      this.element.scrollTop = top - clientHeight / 2;
  }

  redraw() {
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      this.#paint();
    });
  }

  #paint() {
    const { canvas, start, end, total, selected } = this;
    const [width, height] = [canvas.clientWidth, this.element.clientHeight];
    if (!width || !height) return;
    const [across, down] = [width, height].map((size) => Math.round(size * devicePixelRatio));
    if (canvas.width !== across || canvas.height !== down) {
      Object.assign(canvas, { width: across, height: down });
      canvas.style.height = `${height}px`;
    }
    const context = canvas.getContext("2d", { alpha: false });
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    this.theme ??= readTheme(this.element);
    const frame = { width, height, start, end, total, selected, theme: this.theme, scroll: this.element.scrollTop };
    new Painter(context, { ...frame, hovered: this.#hovered, range: this.#range }).paint(this.lanes, this.trace);
  }

  #time(x) {
    return this.start + ((this.end - this.start) * x) / this.canvas.clientWidth;
  }

  /** The slice or the memory under the pointer. */
  #at({ offsetX, offsetY }) {
    const [time, y] = [this.#time(offsetX), offsetY + this.element.scrollTop];
    const lane = offsetY > RULER && this.lanes.find(({ top, height }) => top <= y && y < top + height);
    const slice = lane?.track?.rows[Math.floor((y - lane.top) / ROW)]?.near(time, this.#time(3) - this.start);
    return { time, slice: slice ?? null, memory: lane?.memory };
  }

  #tell(event, title, detail) {
    const { tooltip } = this;
    tooltip.replaceChildren(element("b", title), element("div.faint", detail));
    tooltip.hidden = false;
    tooltip.style.left = `${Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 8)}px`;
    tooltip.style.top = `${event.clientY + 16}px`;
  }

  #hover(event) {
    const { time, slice, memory } = event ? this.#at(event) : { slice: null };
    if (slice) {
      const transit = slice.partner && `${duration(slice.transit)} from sender to receiver`;
      this.#tell(event, slice.name, [duration(slice.duration), transit, slice.args.line].filter(Boolean).join(" · "));
    } else if (time >= memory?.times[0]) {
      const held = memory.sizes[firstAbove(memory.times, time) - 1];
      this.#tell(event, bytes(held), `at ${moment(time, this.#time(1) - this.start)}`);
    } else this.tooltip.hidden = true;
    this.canvas.style.cursor = slice ? "pointer" : "";
    if (slice !== this.#hovered) this.redraw();
    this.#hovered = slice;
  }

  #dragToPan(press, pick) {
    const [{ start, end }, { scrollTop }, { slice }] = [this, this.element, this.#at(press)];
    const move = (dx, dy) => {
      const shift = (dx * (end - start)) / this.canvas.clientWidth;
      this.show(start - shift, end - shift);
      this.element.scrollTop = scrollTop - dy;
    };
    return { move, end: (hasMoved) => hasMoved || pick(slice) };
  }

  #dragToZoom({ offsetX, clientX, clientY }) {
    const times = () => this.#range.map((x) => this.#time(x));
    const move = (dx) => {
      this.#range = [offsetX, offsetX + dx].sort((a, b) => a - b);
      const [start, end] = times();
      this.#tell({ clientX: clientX + dx, clientY }, duration(end - start), "Let go to zoom in");
      this.redraw();
    };
    const end = (hasMoved) => {
      if (hasMoved) this.show(...times());
      this.#range = null;
    };
    return { move, end };
  }

  #listen(pick) {
    const { canvas } = this;
    const turn = (event) => {
      event.preventDefault();
      const isSideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
      if (isSideways) this.pan((event.deltaX || event.deltaY) / canvas.clientWidth);
      else this.zoom(wheelZoom(event), this.#time(event.offsetX));
    };
    canvas.addEventListener("wheel", turn, { passive: false });
    canvas.addEventListener("pointermove", (event) => event.buttons || this.#hover(event));
    canvas.addEventListener("pointerleave", () => this.#hover(null));
    canvas.addEventListener("dblclick", () => this.selected && this.zoomTo(this.selected));
    onDrag(canvas, (press) =>
      press.shiftKey || press.offsetY < RULER ? this.#dragToZoom(press) : this.#dragToPan(press, pick),
    );
    new ResizeObserver(() => this.redraw()).observe(this.element);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
      this.theme = null;
      this.redraw();
    });
  }
}

/** A canvas knows no CSS variables, so an element resolves them for it. */
function readTheme(parent) {
  const probe = parent.appendChild(element("span"));
  const theme = { font: getComputedStyle(probe).fontFamily };
  for (const name of ["page", "panel", "line", "text", "faint", "accent"]) {
    probe.style.color = `var(--${name})`;
    theme[name] = getComputedStyle(probe).color;
  }
  probe.remove();
  return theme;
}
