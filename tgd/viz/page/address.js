// The page's state in its address, as `#PLACE&name=value`, so that a reload or a shared link brings it back.

// Browsers refuse a page that changes its address too often, so a burst of changes is paid for by waiting.
const [BURST, INTERVAL] = [30, 300];
let paidUntil = 0;
let pending;

/** `{place, ...values}`, all strings. */
export function readAddress() {
  const [place, ...pairs] = location.hash.slice(1).split("&");
  return { ...Object.fromEntries(new URLSearchParams(pairs.join("&"))), place };
}

/** Empty values are left out. Back returns from a state that `isNew`. */
export function writeAddress({ place, ...values }, isNew = false) {
  const given = Object.entries(values).filter(([, value]) => value || value === 0);
  const hash = place + (given.length ? `&${new URLSearchParams(given)}` : "");
  const write = () => {
    paidUntil = Math.max(paidUntil, performance.now()) + INTERVAL;
    history[isNew ? "pushState" : "replaceState"](null, "", hash ? `#${hash}` : location.pathname);
  };
  clearTimeout(pending);
  if (hash === location.hash.slice(1)) return;
  const wait = paidUntil - BURST * INTERVAL - performance.now();
  if (wait > 0) pending = setTimeout(write, wait);
  else write();
}

/** Calls `show` with the address, and again whenever the user goes to another. */
export function followAddress(show) {
  addEventListener("hashchange", () => {
    clearTimeout(pending);
    show(readAddress());
  });
  show(readAddress());
}

/** The position that `text` gives in `list`, or else -1. */
export const positionIn = (list, text) => (/^\d+$/.test(text) && text < list.length ? Number(text) : -1);
