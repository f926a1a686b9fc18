// Markdown's blocks. Each reader takes the lines and a position, and returns a node and the
// position after it, or nothing. A line is read a fixed number of times for each level of nesting.

import { codeBlock } from "./code.js";
import { element } from "./dom.js";
import { renderInline } from "./inline.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}|~{3,})/;
const HEADING = /^ {0,3}(#{1,6}) /;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) /;

const isBlank = (line) => !line.trim();
const indentOf = (line) => line.search(/[^ ]|$/);
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
const tabsToSpaces = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));

function fenceOf(line) {
  const [opening, indent, mark] = FENCE.exec(line) ?? [];
  const info = opening && line.slice(opening.length).trim();
  if (opening && !info.includes("`")) return { indent: indent.length, mark, info };
}

function startsBlock(line) {
  return fenceOf(line) || isRule(line) || [HEADING, QUOTE, ITEM].some((start) => start.test(line));
}

function endOf(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

function readCode(lines, start) {
  const fence = fenceOf(lines[start]);
  if (!fence) return;
  const closes = (other) => other?.mark.startsWith(fence.mark) && !other.info;
  const end = endOf(lines, start + 1, (line) => !closes(fenceOf(line)));
  const code = lines.slice(start + 1, end).map((line) => dedent(line, fence.indent));
  return [codeBlock(code.join("\n"), fence.info.split(" ", 1)[0]), end + 1];
}

function readHeading(lines, start) {
  const found = HEADING.exec(lines[start]);
  if (!found) return;
  const title = lines[start].slice(found[0].length).trim().replace(/ #+$/, "");
  return [element(`h${found[1].length}`, renderInline(title)), start + 1];
}

function readRule(lines, start) {
  if (isRule(lines[start])) return [element("hr"), start + 1];
}

function readQuote(lines, start, depth) {
  if (depth >= MAX_DEPTH || !QUOTE.test(lines[start])) return;
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const quoted = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", readBlocks(quoted, depth + 1)), end];
}

function readList(lines, start, depth) {
  const first = depth < MAX_DEPTH && ITEM.exec(lines[start]);
  if (!first) return;
  const list = first[2] ? element("ol", [], { start: Number(first[2]) }) : element("ul");
  let position = start;
  while (position < lines.length) {
    const item = ITEM.exec(lines[position]);
    if (!item || !item[2] !== !first[2] || isRule(lines[position])) break;
    // Models indent loosely, so two columns past the marker's start are enough.
    const isInside = (line) => isBlank(line) || indentOf(tabsToSpaces(line)) >= item[1].length + 2;
    const end = endOf(lines, position + 1, isInside);
    const inner = lines
      .slice(position + 1, end)
      .map((line) => dedent(tabsToSpaces(line), item[0].length));
    const content = [lines[position].slice(item[0].length), ...inner];
    list.append(element("li", readBlocks(content, depth + 1)));
    position = end;
  }
  return [list, position];
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (!cells[0]) cells.shift();
  if (!cells.at(-1)) cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function startsTable(lines, start) {
  if (!lines[start].includes("|") || !lines[start + 1]?.includes("-")) return false;
  const rules = cellsOf(lines[start + 1]);
  const isUnderline = rules.every((rule) => /^:?-+:?$/.test(rule));
  return isUnderline && rules.length === cellsOf(lines[start]).length;
}

/** Short rows are not padded: a wide header over many of them would cost their product. */
function readTable(lines, start) {
  if (!startsTable(lines, start)) return;
  const alignments = cellsOf(lines[start + 1]).map((rule) =>
    !rule.endsWith(":") ? "left" : rule.startsWith(":") ? "center" : "right",
  );
  const row = (line, tag) => {
    const cell = (text, column) =>
      element(tag, renderInline(text), { className: alignments[column] ?? "left" });
    return element("tr", cellsOf(line).map(cell));
  };
  const end = endOf(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", [row(lines[start], "th")]);
  const body = element("tbody", lines.slice(start + 2, end).map((line) => row(line, "td")));
  return [element("div", [element("table", [head, body])], { className: "table" }), end];
}

function readParagraph(lines, start) {
  const continues = (line, at) => !isBlank(line) && !startsBlock(line) && !startsTable(lines, at);
  const end = endOf(lines, start + 1, continues);
  return [element("p", renderInline(lines.slice(start, end).join("\n").trim())), end];
}

const READERS = [readCode, readHeading, readRule, readQuote, readList, readTable, readParagraph];

function readBlocks(lines, depth) {
  const blocks = [];
  let position = endOf(lines, 0, isBlank);
  while (position < lines.length) {
    let found;
    for (const read of READERS) found ??= read(lines, position, depth);
    blocks.push(found[0]);
    position = endOf(lines, found[1], isBlank);
  }
  return blocks;
}

/** Unchanged blocks stay in place, so a selection survives while the text grows. */
export function renderMarkdown(container, text) {
  const shown = [...container.children];
  const blocks = readBlocks(text.split(/\r?\n/), 0);
  blocks.forEach((block, index) => {
    if (!shown[index]) container.append(block);
    else if (!shown[index].isEqualNode(block)) shown[index].replaceWith(block);
  });
  for (const stale of shown.slice(blocks.length)) stale.remove();
}
