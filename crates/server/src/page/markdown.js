// The Markdown that models write, as DOM nodes. Text only ever becomes text nodes, so HTML in it
// stays text; images are never loaded, and links lead only to http and https addresses.

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^(?:-{3,}|\*{3,}|_{3,}) *$/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
// Spans are bounded, so that a text full of unmatched marks takes linear time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_[\]|#~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /\*\*(?<strong>\S.{0,999}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<!\s)\k<mark>(?![\w*])/,
    /!?\[(?<label>[^[\]]{1,999})\]\((?<href>https?:\/\/[^\s)]{1,1999})\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function element(name, children = [], properties = {}) {
  const node = Object.assign(document.createElement(name), properties);
  for (const child of children) node.append(child);
  return node;
}

function spans(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    const { escaped, code, label, href } = match.groups;
    const tag = ["strong", "del", "em"].find((name) => match.groups[name]);
    nodes.push(text.slice(end, match.index));
    if (tag) nodes.push(element(tag, spans(match.groups[tag], depth + 1)));
    else if (href)
      nodes.push(element("a", spans(label, depth + 1), { href, target: "_blank", rel: "noreferrer" }));
    else nodes.push(escaped ?? element("code", [code]));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

// Removes and returns the leading lines that `belongs` accepts.
function take(lines, belongs) {
  const end = lines.findIndex((line, index) => !belongs(line, index));
  return lines.splice(0, end < 0 ? lines.length : end);
}

function code(lines) {
  const [, indent, fence] = lines.shift().match(FENCE);
  const body = take(lines, (line) => !line.trimStart().startsWith(fence));
  lines.shift();
  return element("pre", [element("code", [body.map((line) => outdent(line, indent.length)).join("\n")])]);
}

function list(lines, depth) {
  const start = lines[0].match(ITEM)[2];
  const node = start ? element("ol", [], { start: Number(start) }) : element("ul");
  while (lines.length) {
    const item = lines[0].match(ITEM);
    if (!item || !item[2] !== !start) break;
    const first = lines.shift().slice(item[0].length);
    const rest = take(lines, (line) => !line.trim() || indentOf(line) > item[1].length);
    node.append(
      element("li", blocks([first, ...rest.map((line) => outdent(line, item[0].length))], depth + 1)),
    );
  }
  return node;
}

function table(lines) {
  const [head, , ...rows] = take(lines, (line) => line.includes("|"));
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
  const row = (line, tag) =>
    element(
      "tr",
      cells(line).map((cell) => element(tag, spans(cell.trim()))),
    );
  return element("table", [row(head, "th"), ...rows.map((line) => row(line, "td"))]);
}

function heading(lines) {
  const [, marks, text] = lines.shift().match(HEADING);
  return element(`h${Math.min(marks.length + 1, 6)}`, spans(text));
}

function quote(lines, depth) {
  const inner = take(lines, (line) => line.startsWith(">")).map((line) => line.replace(/^> ?/, ""));
  return element("blockquote", blocks(inner, depth + 1));
}

// The reader for the block that starts at `line`, unless that is a paragraph.
function readerOf(line, next = "") {
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return (lines) => lines.shift() && element("hr");
  if (ITEM.test(line)) return list;
  if (line.startsWith(">")) return quote;
  if (line.includes("|") && TABLE_RULE.test(next)) return table;
}

function paragraph(lines) {
  const text = take(lines, (line, index) => line.trim() && !readerOf(line, lines[index + 1])).join("\n");
  return element("p", spans(text));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [lines.join("\n")];
  const nodes = [];
  while (lines.length) {
    if (lines[0].trim()) nodes.push((readerOf(lines[0], lines[1]) ?? paragraph)(lines, depth));
    else lines.shift();
  }
  return nodes;
}

export const markdown = (text) => blocks(text.split(/\r?\n/), 0);
