// Draws one frame of the timeline. Slices cost by the pixel, however many of them there are.

import { moment } from "../format.js";
import { firstAbove } from "./model.js";

export const RULER = 28;
export const ROW = 22;
const INK = "#10151f"; // on slices, which are light in both themes
const DIMMED = 0.15;
const [ARROW_SPACING, MARK_SPACING] = [10, 20]; // the fewest pixels for each, on average

export class Painter {
  /** `frame` has the size, `scroll`, the times `start` and `end`, the `theme`, and what is pointed at or chosen. */
  constructor(context, frame) {
    Object.assign(this, frame, { context, scale: frame.width / (frame.end - frame.start) });
    const rough = Math.min(110, frame.width / 5) / this.scale;
    const power = 10 ** Math.floor(Math.log10(rough));
    this.tick = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  }

  x(time) {
    return (time - this.start) * this.scale;
  }

  top(row) {
    return row.track.top + row.depth * ROW - this.scroll;
  }

  paint(lanes, { flows, marks }) {
    const { context, theme } = this;
    context.font = `11px ${theme.font}`;
    context.textBaseline = "middle";
    this.#box(theme.page, 0, 0, this.width, this.height);
    for (const time of this.#ticks()) this.#box(theme.line, Math.round(this.x(time)), 0, 1, this.height, 0.6);
    for (const { top, height, track, memory } of lanes) {
      const y = top - this.scroll;
      if (y + height < 0 || y > this.height) continue;
      if (track) track.rows.forEach((row) => this.#row(row));
      else if (memory) this.#memory(memory, y + 4, height - 8);
      else this.#box(theme.panel, 0, y, this.width, height);
    }
    this.#marks(marks);
    this.#flows(flows);
    if (this.hovered) this.#outline(this.hovered, 1);
    if (this.selected) this.#outline(this.selected, 2);
    if (this.range) this.#box(theme.accent, this.range[0], 0, this.range[1] - this.range[0], this.height, 0.18);
    this.#ruler();
  }

  #box(colour, x, y, width, height, opacity = 1) {
    this.context.fillStyle = colour;
    this.context.globalAlpha = opacity;
    this.context.fillRect(x, y, width, height);
    this.context.globalAlpha = 1;
  }

  *#ticks() {
    for (let at = Math.ceil(this.start / this.tick); at * this.tick < this.end; at++) yield at * this.tick;
  }

  #ruler() {
    const { context, theme, width } = this;
    this.#box(theme.page, 0, 0, width, RULER);
    this.#box(theme.line, 0, RULER - 1, width, 1);
    let free = 0; // a label is drawn whole, or not at all
    for (const time of this.#ticks()) {
      const [x, label] = [Math.round(this.x(time)), moment(time, this.tick)];
      const right = x + 5 + context.measureText(label).width;
      if (x < free) continue;
      this.#box(theme.line, x, 10, 1, RULER - 10);
      context.fillStyle = theme.faint;
      if (right <= width) context.fillText(label, x + 5, 17);
      free = right + 2;
    }
    const shown = Math.max(3, (width * (this.end - this.start)) / this.total);
    if (shown < width - 1) this.#box(theme.accent, Math.min((width * this.start) / this.total, width - 3), 0, shown, 3);
  }

  #row(row) {
    const { starts, ends, slices, found } = row;
    const y = this.top(row) + 2;
    let index = firstAbove(ends, this.start);
    while (index < slices.length && starts[index] < this.end) {
      const [left, right] = [Math.max(0, this.x(starts[index])), Math.min(this.width, this.x(ends[index]))];
      if (right - left >= 1) {
        this.#slice(slices[index], left, right, y, found && found[index] === found[index + 1]);
        index++;
      } else {
        const pixel = Math.floor(left);
        const next = Math.max(index + 1, firstAbove(ends, this.start + (pixel + 1) / this.scale, index));
        this.#crowd(row, index, next, pixel, y);
        index = next;
      }
    }
  }

  #slice({ colour, name }, left, right, y, isDimmed) {
    const width = right - left - (right - left > 4 ? 1 : 0);
    this.#box(colour, left, y, width, ROW - 4, isDimmed ? DIMMED : 1);
    if (width < 30 || isDimmed) return;
    const { context } = this;
    context.save();
    context.beginPath();
    context.rect(left, y, width - 3, ROW);
    context.clip();
    context.fillStyle = INK;
    context.fillText(name.slice(0, width / 4), left + 4, y + ROW / 2 - 1.5);
    context.restore();
  }

  /** Slices within one pixel: it is as solid as they are busy, in the colour of a match or of a typical one. */
  #crowd({ slices, starts, busy, found }, from, to, x, y) {
    const isAlone = !(this.x(starts[to]) < x + 3);
    if (found && found[to] > found[from]) {
      return this.#box(slices[firstAbove(found, found[from], from) - 1].colour, x, y, isAlone ? 2 : 1, ROW - 4);
    }
    const typical = Math.min(to, firstAbove(busy, (busy[from] + busy[to]) / 2, from)) - 1;
    const opacity = isAlone ? 1 : Math.min(1, 0.4 + 0.6 * (busy[to] - busy[from]) * this.scale);
    this.#box(slices[typical].colour, x, y, isAlone ? 2 : 1, ROW - 4, found ? DIMMED : opacity);
  }

  /** Each pixel shows the most that was held during it, so that no peak is lost. */
  #memory({ times, sizes, peak }, y, height) {
    const { context, theme } = this;
    const [first, last] = [Math.max(0, Math.floor(this.x(times[0]))), this.width];
    context.beginPath();
    let index = firstAbove(times, this.start);
    for (let x = first; x < last; x++) {
      let most = sizes[index - 1] ?? 0;
      for (; index < times.length && this.x(times[index]) < x + 1; index++) most = Math.max(most, sizes[index]);
      const level = y + height * (1 - most / (peak || 1));
      context.lineTo(x, level);
      context.lineTo(x + 1, level);
    }
    context.strokeStyle = context.fillStyle = theme.accent;
    context.lineWidth = 1;
    context.globalAlpha = 0.7;
    context.stroke();
    context.lineTo(last, y + height);
    context.lineTo(first, y + height);
    context.globalAlpha = 0.1;
    context.fill();
    context.globalAlpha = 1;
  }

  /** A line across all lanes where each call ended, once few enough are in view. */
  #marks(times) {
    const inView = times.subarray(firstAbove(times, this.start), firstAbove(times, this.end));
    if (inView.length * MARK_SPACING > this.width) return;
    for (const time of inView) this.#box(this.theme.text, Math.round(this.x(time)) - 1, 0, 1, this.height, 0.35);
  }

  /** Arrows that would crowd out the slices are left for a closer look. */
  #flows(flows) {
    const isInView = ({ from, to }) =>
      Math.max(from.start, to.start) > this.start && Math.min(from.start, to.start) < this.end;
    const inView = flows.filter(isInView);
    const haveRoom = inView.length * ARROW_SPACING < this.width;
    for (const { from, to } of inView) {
      const isChosen = from === this.selected || to === this.selected;
      if (haveRoom || isChosen) this.#arrow(from, to, isChosen);
    }
  }

  #arrow(from, to, isChosen) {
    const { context, theme } = this;
    const [x0, x1] = [from, to].map(({ start }) => Math.max(-1e5, Math.min(1e5, this.x(start))));
    const [top0, top1] = [from, to].map(({ row }) => this.top(row));
    const down = top1 >= top0 ? 1 : -1;
    const [y0, y1] = [top0 + ROW / 2, top1 + ROW / 2 - down * (ROW / 2 - 2)];
    context.strokeStyle = context.fillStyle = isChosen ? theme.accent : theme.faint;
    context.lineWidth = isChosen ? 2 : 1;
    context.beginPath();
    context.moveTo(x0, y0);
    context.bezierCurveTo(x0, (y0 + y1) / 2, x1, (y0 + y1) / 2, x1, y1 - down * 5);
    context.stroke();
    context.beginPath();
    context.moveTo(x1, y1);
    context.lineTo(x1 - 3.5, y1 - down * 7);
    context.lineTo(x1 + 3.5, y1 - down * 7);
    context.fill();
  }

  #outline({ start, end, row }, thickness) {
    const [left, right] = [Math.max(-5, this.x(start)), Math.min(this.width + 5, this.x(end))];
    if (right < left) return;
    this.context.strokeStyle = this.theme.text;
    this.context.lineWidth = thickness;
    this.context.strokeRect(left, this.top(row) + 1.5, Math.max(1, right - left), ROW - 3);
  }
}
