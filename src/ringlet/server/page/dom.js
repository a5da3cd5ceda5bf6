// Helpers that build elements and move the focus. Text only ever becomes text nodes.

const SVG = "http://www.w3.org/2000/svg";
const NUMBERS = new Intl.NumberFormat("en");

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

// `name` is the id of a symbol in index.html.
export function icon(name) {
  const svg = document.createElementNS(SVG, "svg");
  svg.appendChild(document.createElementNS(SVG, "use")).setAttribute("href", `#icon-${name}`);
  return svg;
}

export const button = (label, onclick, className = "") => element("button", { type: "button", className, onclick }, label);

export function iconButton(name, label, onclick) {
  return Object.assign(button(icon(name), onclick, `icon ${name}`), { ariaLabel: label, title: label });
}

export function copyButton(label, getText) {
  const copy = iconButton("copy", label, async () => {
    await copyText(getText());
    copy.replaceChildren(icon("done"));
    setTimeout(() => copy.replaceChildren(icon("copy")), 1200);
  });
  return copy;
}

// A page that another machine serves over plain HTTP has no `navigator.clipboard`.
async function copyText(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

// Makes `nodes` the children of `parent`. Those already in place stay untouched, and keep focus and selection.
export function setChildren(parent, nodes) {
  const kept = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!kept.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// On a touch screen Enter starts a new line, since its keyboard has no Shift-Enter.
export function isSubmit(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
}

let touched = false, clicked = null;
addEventListener("pointerdown", (event) => (touched = event.pointerType === "touch"), true);
addEventListener("keydown", () => (touched = false), true);

// After a tap this does nothing, or the keyboard would cover the reply.
export function focusComposer() {
  if (!touched) $("#text").focus();
}

// A click can put another button under the pointer, as Send does with Stop. A double click must not press it.
function ignoreStrayClick(event) {
  const target = event.target.closest("button");
  if (event.detail < 2 || !target) clicked = target;
  else if (target.ariaLabel !== clicked?.ariaLabel) {
    event.preventDefault();
    event.stopPropagation();
    focusComposer();
  }
}
addEventListener("click", ignoreStrayClick, true);

export const count = (number, noun) => `${NUMBERS.format(number)} ${noun}${number === 1 ? "" : "s"}`;
