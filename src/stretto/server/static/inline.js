// Markdown within a paragraph, in one pass.

import { element } from "./dom.js";

// Bounds both the search for an opening mark and the depth of the result.
const MAX_OPEN_MARKS = 16;
const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?=https?:|mailto:)|\bhttps?:\/\//g;
const DESTINATION = /\(((?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/y;
const ANGLED_ADDRESS = /([^\s<>]{1,2000})>/y;
const BARE_ADDRESS = /(?:[^\s<>()[\]*`"]|\([^\s()]{0,200}\)){1,2000}/y;
const SAFE_ADDRESS = /^(?:https?:\/\/|mailto:)/i;

const isSpace = (character) => /\s/.test(character);
const isPunctuation = (character) => /[\p{P}\p{S}]/u.test(character);
const isWord = (character) => !isSpace(character) && !isPunctuation(character);
const touchesText = (inner, outer) => isWord(inner) || (!isSpace(inner) && !isWord(outer));

function link(href, children) {
  if (!SAFE_ADDRESS.test(href)) return element("span", children);
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

/** For each length of backtick run, where such runs start, last first. */
function backtickRuns(text) {
  const runs = new Map();
  for (const run of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run[0].length)) runs.set(run[0].length, []);
    runs.get(run[0].length).push(run.index);
  }
  return runs;
}

function joinStrings(pieces) {
  const joined = [];
  for (const piece of pieces) {
    if (typeof piece === "string" && typeof joined.at(-1) === "string") {
      joined[joined.length - 1] += piece;
    } else joined.push(piece);
  }
  return joined;
}

class InlineParser {
  position = 0;
  pieces = [];
  openMarks = [];

  constructor(text) {
    this.text = text;
    this.backticks = backtickRuns(text);
  }

  parse() {
    for (;;) {
      const start = this.position;
      const found = this.take(MARK);
      this.pieces.push(this.text.slice(start, found?.index));
      if (!found) return joinStrings(this.pieces);
      const [mark] = found;
      if (mark[0] === "\\") this.pieces.push(mark[1]);
      else if (mark[0] === "`") this.code(mark);
      else if ("*_~".includes(mark[0])) this.emphasis(mark);
      else if (mark.endsWith("[")) this.open("[", mark);
      else if (mark === "]") this.closeLink();
      else this.address(mark);
    }
  }

  take(pattern) {
    pattern.lastIndex = this.position;
    const found = pattern.exec(this.text);
    if (found) this.position = pattern.lastIndex;
    return found;
  }

  /** The mark stays as text unless something closes it. */
  open(kind, mark) {
    this.openMarks.push({ kind, index: this.pieces.push(mark) - 1 });
    if (this.openMarks.length > MAX_OPEN_MARKS) this.openMarks.shift();
  }

  /** Removes and returns all that follows an open mark. */
  contentAfter(opener) {
    this.openMarks.length = this.openMarks.indexOf(opener) + 1;
    return joinStrings(this.pieces.splice(opener.index + 1));
  }

  code(mark) {
    const starts = this.backticks.get(mark.length) ?? [];
    while (starts.at(-1) < this.position) starts.pop();
    if (!starts.length) return void this.pieces.push(mark);
    const code = this.text.slice(this.position, starts.at(-1));
    this.pieces.push(element("code", [code.trim() || code]));
    this.position = starts.at(-1) + mark.length;
  }

  emphasis(mark) {
    const kind = mark[0];
    if (kind === "~" ? mark.length !== 2 : mark.length > 3) return void this.pieces.push(mark);
    const before = this.text[this.position - mark.length - 1] ?? " ";
    const after = this.text[this.position] ?? " ";
    const canOpen = touchesText(after, before) && !(kind === "_" && isWord(before));
    const canClose = touchesText(before, after) && !(kind === "_" && isWord(after));
    // Between two words, "**" does not close "*", nor the reverse.
    const fits = (open) =>
      open.kind === kind && !(canOpen && this.pieces[open.index].length + mark.length === 3);
    let rest = mark;
    while (canClose && rest) {
      const opener = this.openMarks.findLast(fits);
      if (!opener) break;
      const used = Math.min(2, rest.length, this.pieces[opener.index].length);
      const tag = kind === "~" ? "del" : used === 2 ? "strong" : "em";
      const content = this.contentAfter(opener);
      this.pieces.push(element(tag, content));
      this.pieces[opener.index] = this.pieces[opener.index].slice(used);
      if (!this.pieces[opener.index]) this.openMarks.pop();
      rest = rest.slice(used);
    }
    if (canOpen && rest) this.open(kind, rest);
    else this.pieces.push(rest);
  }

  /** An image becomes a link to it, so that no answer can make the browser fetch anything. */
  closeLink() {
    const opener = this.openMarks.findLast((open) => open.kind === "[");
    const destination = opener && this.take(DESTINATION)?.[1];
    if (!destination) {
      this.openMarks = this.openMarks.filter((open) => open !== opener);
      return void this.pieces.push("]");
    }
    const content = this.contentAfter(opener);
    this.pieces[opener.index] = link(destination, content.some(Boolean) ? content : [destination]);
    this.openMarks = this.openMarks.filter((open) => open.kind !== "[");
  }

  address(mark) {
    const isInLink = this.openMarks.some((open) => open.kind === "[");
    const found = !isInLink && this.take(mark === "<" ? ANGLED_ADDRESS : BARE_ADDRESS);
    if (!found) return void this.pieces.push(mark);
    if (mark === "<") return void this.pieces.push(link(found[1], [found[1]]));
    while (".,;:!?'_~".includes(this.text[this.position - 1])) this.position--;
    const address = mark + this.text.slice(found.index, this.position);
    this.pieces.push(link(address, [address]));
  }
}

/** Strings and elements. */
export const renderInline = (text) => new InlineParser(text).parse();
