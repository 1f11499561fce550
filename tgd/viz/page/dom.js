// Builds elements. Strings only ever become text, so no name in a file can be markup.

function fill(node, classes, contents) {
  node.classList.add(...classes);
  for (const content of contents.flat()) {
    if (content?.constructor === Object) {
      for (const [name, value] of Object.entries(content)) {
        if (name === "style") for (const entry of Object.entries(value)) node.style.setProperty(...entry);
        else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
        else node.setAttribute(name, value);
      }
    } else if (content !== null && content !== undefined && content !== false) {
      node.append(content);
    }
  }
  return node;
}

/** `element("p.note", {title, onclick}, "text", child, [more])`. Null and false are left out. */
export function element(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), classes, contents);
}

export function svg(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, contents);
}

/** `columns` are `{title, cell, style}`, where `style` is a class. `pick` hears of the row that is chosen. */
export function table(columns, rows, pick) {
  const cell = (tag, { style }, content) => element(style ? `${tag}.${style}` : tag, content);
  const line = (row, index) => {
    const choose = () => pick(row, index);
    const actions = pick && { tabindex: 0, onclick: choose, onkeydown: ({ key }) => key === "Enter" && choose() };
    return element(
      "tr",
      actions,
      columns.map((column) => cell("td", column, column.cell(row, index))),
    );
  };
  const head = element(
    "tr",
    columns.map((column) => cell("th", column, column.title)),
  );
  return element("table", element("thead", head), element("tbody", rows.map(line)));
}

/** Marks one element under `parent` as the current one, or none. */
export function markCurrent(parent, node) {
  for (const old of parent.querySelectorAll("[aria-current]")) old.removeAttribute("aria-current");
  node?.setAttribute("aria-current", "true");
  node?.scrollIntoView({ block: "nearest" });
}

export function keyHints(hints) {
  const hint = ([keys, action]) => element("span", element("kbd", keys), ` ${action}`);
  return element("span.hints", hints.map(hint));
}

/** Runs the action for a plain key, unless it is being typed into a field. */
export function bindKeys(actions) {
  addEventListener("keydown", (event) => {
    const action = actions[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey || event.target.type === "search") return;
    event.preventDefault();
    action();
  });
}

/** Follows drags on `node`. `begin` gets the press, and returns `{move, end}`; `end` is told whether it moved. */
export function onDrag(node, begin) {
  node.addEventListener("pointerdown", (press) => {
    if (press.button !== 0) return;
    const { move, end } = begin(press);
    const listening = new AbortController();
    const listen = (type, listener) => addEventListener(type, listener, { signal: listening.signal });
    let hasMoved = false;
    listen("pointermove", (event) => {
      const [dx, dy] = [event.clientX - press.clientX, event.clientY - press.clientY];
      if ((hasMoved ||= Math.hypot(dx, dy) > 3)) move(dx, dy);
    });
    listen("pointercancel", () => listening.abort());
    listen("pointerup", () => {
      listening.abort();
      end(hasMoved);
    });
  });
}

/** How much a turn of the wheel, or a pinch, magnifies. */
export function wheelZoom({ deltaY, deltaMode, ctrlKey }) {
  const pixels = deltaMode ? 30 * deltaY : deltaY;
  return Math.exp(-Math.max(-0.7, Math.min(0.7, pixels * (ctrlKey ? 0.01 : 0.003))));
}
