// Builds elements. Strings only ever become text, so no name in a file can be markup.

const TABLE_HEAD = 24; // pixels, which stay in view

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

/** `columns` are `{title, cell, style}`, where `style` is a class. `action` gives what a click on a row does. */
export function table(columns, rows, action) {
  const cell = (tag, { style }, content) => element(style ? `${tag}.${style}` : tag, content);
  const line = (row, index) => {
    const choose = action?.(row);
    const keys = { Enter: choose, ArrowUp: () => moveFocus(-1), ArrowDown: () => moveFocus(1) };
    return element(
      "tr",
      choose && { tabindex: 0, onclick: choose, onkeydown: onKeys(keys) },
      columns.map((column) => cell("td", column, column.cell(row, index))),
    );
  };
  const moveFocus = (direction) => {
    const stops = [...body.querySelectorAll("[tabindex]")];
    stops[stops.indexOf(document.activeElement) + direction]?.focus();
  };
  const body = element("tbody", rows.map(line));
  const head = element(
    "tr",
    columns.map((column) => cell("th", column, column.title)),
  );
  return element("table", element("thead", head), body);
}

/** Marks one element under `parent` as the current one, or none. */
export function markCurrent(parent, node) {
  for (const old of parent.querySelectorAll("[aria-current]")) old.removeAttribute("aria-current");
  node?.setAttribute("aria-current", "true");
  const pane = node?.closest(".scroll");
  if (!pane) return;
  // scrollIntoView would move the whole page too, in a narrow window.
  const [inner, outer] = [node.getBoundingClientRect(), pane.getBoundingClientRect()];
  pane.scrollTop += Math.min(0, inner.top - outer.top - TABLE_HEAD) || Math.max(0, inner.bottom - outer.bottom);
}

export function keyHints(hints) {
  const hint = ([keys, action]) => element("span", element("kbd", keys), ` ${action}`);
  return element("span.hints", hints.map(hint));
}

/** A listener that runs the action for a plain key. Nothing further out then gets that key. */
export function onKeys(actions) {
  return (event) => {
    const action = actions[event.key.length === 1 ? event.key.toLowerCase() : event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    event.stopPropagation();
    action(event);
  };
}

/** The page's own keys, less those that the focused element has a use for. */
export function bindKeys(actions) {
  const listener = onKeys(actions);
  addEventListener("keydown", (event) => {
    const { key, target } = event;
    const isScrolling = key.startsWith("Arrow") && target.matches(".source");
    if (target.type !== "search" && !isScrolling && !(key === "Enter" && target.matches("button"))) listener(event);
  });
}

/** `enter` says whether it found something. If so, or after Escape, the keys go back to the page. */
export function searchField(placeholder, search, enter) {
  const onkeydown = onKeys({
    Enter: (event) => event.isComposing || (enter(event) && field.blur()),
    Escape() {
      search((field.value = ""));
      field.blur();
    },
  });
  const oninput = () => search(field.value);
  const field = element("input", { type: "search", placeholder, "aria-label": "Find", oninput, onkeydown });
  return field;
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
