// Markdown into DOM nodes. Text only ever becomes text nodes, so a model's output cannot be run as HTML.

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const INLINE = /(`+)(.+?)\1|\*\*(\S.*?)\*\*|\*([^\s*][^*\n]*?)\*|~~(.+?)~~|\[([^[\]\n]+)\]\((https?:\/\/[^\s)]+)\)/g;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/, HEADING = /^(#{1,6})\s+(.*)/, RULE = /^\s*([-*_])(\s*\1){2,}\s*$/;
const QUOTE = /^\s*> ?/, ITEM = /^(\s*)(?:[-*+]|(\d+)[.)])\s+/, TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
const MAX_DEPTH = 16;

function inline(text) {
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(INLINE)) {
    const [whole, , code, strong, em, del, label, href] = match;
    const node = code ? element("code", {}, code)
      : href ? element("a", { href, target: "_blank", rel: "noreferrer" }, label)
      : element(strong ? "strong" : em ? "em" : "del", {}, ...inline(strong ?? em ?? del));
    nodes.push(text.slice(at, match.index), node);
    at = match.index + whole.length;
  }
  return [...nodes, text.slice(at)];
}

function row(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split("|");
  return element("tr", {}, ...cells.map((cell) => element(tag, {}, ...inline(cell.trim()))));
}

export function markdown(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const lines = text.split("\n"), nodes = [];
  const inner = (some) => markdown(some.join("\n"), depth + 1);
  const opensTable = () => lines[0].includes("|") && TABLE_RULE.test(lines[1] ?? "");
  const takeWhile = (test) => {
    const taken = [];
    while (lines.length && test(lines[0])) taken.push(lines.shift());
    return taken;
  };
  while (lines.length) {
    let match;
    if (!lines[0].trim()) {
      lines.shift();
    } else if ((match = lines[0].match(FENCE))) {
      lines.shift();
      nodes.push(element("pre", {}, element("code", {}, takeWhile((l) => !l.trim().startsWith(match[1])).join("\n"))));
      lines.shift();
    } else if ((match = lines[0].match(HEADING))) {
      lines.shift();
      nodes.push(element(`h${match[1].length}`, {}, ...inline(match[2])));
    } else if (RULE.test(lines[0])) {
      lines.shift();
      nodes.push(element("hr"));
    } else if (QUOTE.test(lines[0])) {
      nodes.push(element("blockquote", {}, ...inner(takeWhile((l) => QUOTE.test(l)).map((l) => l.replace(QUOTE, "")))));
    } else if ((match = lines[0].match(ITEM))) {
      const [marker, indent, number] = match, tag = number ? "OL" : "UL", first = lines.shift().slice(marker.length);
      const rest = takeWhile((l) => !l.trim() || l.search(/\S/) > indent.length)
        .map((l) => l.slice(Math.min(marker.length, l.search(/\S|$/))));
      if (nodes.at(-1)?.tagName !== tag) nodes.push(element(tag, number ? { start: number } : {}));
      nodes.at(-1).append(element("li", {}, ...inner([first, ...rest])));
    } else if (opensTable()) {
      const head = row(lines.splice(0, 2)[0], "th");
      nodes.push(element("table", {}, head, ...takeWhile((l) => l.includes("|")).map((l) => row(l, "td"))));
    } else {
      const goesOn = (l) => l.trim() && !opensTable() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((p) => p.test(l));
      nodes.push(element("p", {}, ...inline([lines.shift(), ...takeWhile(goesOn)].join("\n"))));
    }
  }
  return nodes;
}
