// Shows source code, with line numbers and a little colour.

import { element } from "./dom.js";

const NUMBER = /(?<number>\b(?:0x[\da-f]+|\d+\.?\d*(?:e[+-]?\d+)?)[ful]*)/;
const QUALIFIERS = "(?:__)?(?:kernel|global|local|constant|device|shared|restrict)(?:__)?";
const words = (kind, list) => new RegExp(`(?<${kind}>\\b(?:${list.replaceAll(" ", "|")})\\b)`);
const grammar = (...parts) => new RegExp(parts.map((part) => part.source).join("|"), "g");

export const C = grammar(
  /(?<comment>\/\/.*|^\s*#.*)/,
  words("keyword", `${QUALIFIERS} const extern static inline INLINE typedef struct for while if else return`),
  words("type", "void bool (?:u?(?:char|short|int|long)|half|float|double)\\d*"),
  NUMBER,
);
export const PYTHON = grammar(
  /(?<comment>#.*|""".*""")|(?<string>"[^"]*")/,
  words("keyword", "def lambda return if elif else for while in is not and or match case None True False"),
  NUMBER,
);

function coloured(line, language) {
  const parts = [];
  let end = 0;
  for (const match of line.matchAll(language)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.push(line.slice(end, match.index), element(`span.${kind}`, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, line.slice(end), "\n"];
}

export function sourceView(text, language, firstLine = 1) {
  const lines = text.trimEnd().split("\n");
  const line = (content, index) => element("div", { "data-line": firstLine + index }, coloured(content, language));
  return element("pre.source", { tabindex: 0 }, lines.map(line));
}

/** Scrolls a program that is on the page to one of its kernels. */
export function revealKernel(view, name) {
  const line = [...view.children].find(({ textContent }) => textContent.includes(`void ${name}(`));
  if (line && line.offsetTop > view.clientHeight / 4) view.scrollTop = line.offsetTop;
}
