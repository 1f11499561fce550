// Numbers and names, as people read them.

const PRECISE = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const count = (value) => WHOLE.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const figure = (value) => (typeof value === "number" ? PRECISE.format(value) : "");
export const percent = (part, whole) => `${(whole ? (100 * part) / whole : 0).toFixed(1)}%`;
export const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

function scaled(value, base, units) {
  if (typeof value !== "number") return "";
  let power = 0;
  while (power < units.length - 1 && Math.abs(value) >= 999.5 * base ** power) power++;
  return `${figure(value / base ** power)}${units[power]}`;
}

export const duration = (microseconds) => scaled(microseconds * 1000, 1000, [" ns", " µs", " ms", " s"]);
export const bytes = (value) => scaled(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
export const operations = (value) => scaled(value, 1000, ["", " k", " M", " G", " T"]);

/** A moment, with enough digits to tell it from one that is `step` microseconds later. */
export function moment(microseconds, step) {
  const [size, unit] = step >= 1e5 ? [1e6, "s"] : [1e3, "ms"];
  const digits = Math.max(0, Math.ceil(-Math.log10(step / size) - 1e-9));
  return `${(microseconds / size).toFixed(digits)} ${unit}`;
}

/** A local daemon goes by its socket, whose folder says nothing. */
export const withoutFolders = (text) => text.replace(/ipc:\/\/[^#]*\//g, "");

/** `simplify.py:54`, for a place in a recording. */
export const place = ([file, line]) => (file ? `${file.split("/").at(-1)}:${line}` : "");
