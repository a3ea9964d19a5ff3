// Builds the page. Every string becomes a text node, so nothing that an agent wrote is markup.

// Characters that are invisible, or that reorder their neighbours or start a line.
const HIDDEN = /[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu;
const UNITS = [["d", 86400], ["h", 3600], ["m", 60]];
const drawn = new WeakMap();
let clockOffset = 0;

export function printable(text) {
  return String(text).replace(HIDDEN, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : printable(child)));
}

function build(node, children) {
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (value || value === 0) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...nodes(children));
  return node;
}

/** el("a.row", {href}, "text", [more]): the attributes are optional, and falsy children dropped. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return build(node, children);
}

export function svg(tag, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), children);
}

/** Redraws only if the data has changed, and then keeps the keyboard's place. */
export function draw(container, data, make) {
  const text = JSON.stringify(data);
  if (drawn.get(container) === text) return;
  drawn.set(container, text);
  const name = (node) => node.getAttribute("href") ?? node.dataset.id ?? node.textContent;
  const focused = container.contains(document.activeElement) && name(document.activeElement);
  const opened = [...container.querySelectorAll("details[open] > summary")].map(name);
  const { scrollTop } = container;
  container.replaceChildren(...nodes([make(data)]));
  container.scrollTop = scrollTop;
  for (const node of container.querySelectorAll("a, button, summary, input")) {
    if (node.matches("summary") && opened.includes(name(node))) node.parentNode.open = true;
    if (name(node) === focused) node.focus({ preventScroll: true });
  }
}

export const link = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
export const json = (value) => JSON.stringify(value);
export const amount = (value) => value.toLocaleString("en", { maximumFractionDigits: 6 });
export const empty = (title, hint) => el("div.empty", el("h2", title), el("p", hint));

const TONES = {
  good: ["applied", "allowed", "approved", "undone", "active", "waived"],
  wait: ["hold", "held", "deadline", "undo", "stale", "sending", "pending"],
  bad: ["unknown", "blocked", "denied", "frozen", "failed", "invalid", "mismatch", "unverified",
        "unavailable", "irreversible", "changed", "too late"],
};

export function badge(word, label = word) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(word)) ?? "plain";
  return el(`span.badge.${tone}`, label);
}

export function button(label, onclick, { key, tone, disabled } = {}) {
  const attributes = { type: "button", onclick, disabled, "aria-keyshortcuts": key };
  const hint = key && el("kbd", { "aria-hidden": "true" }, key);
  return el(tone ? `button.${tone}` : "button", attributes, label, hint);
}

export function table(headings, rows) {
  return el("table",
    headings && el("thead", el("tr", headings.map((text) => el("th", { scope: "col" }, text)))),
    el("tbody", rows.map((cells) => el("tr", cells.map((cell) => el("td", cell))))));
}

/** Names and values, in full. Quotes tell the text "10" from the number, and show where it ends. */
export function fields(object) {
  return el("dl.fields", Object.entries(object).map(([name, value]) =>
    [el("dt", name), el("dd", json(value))]));
}

export function pairs(object) {
  const named = (name) => (/^[\w.-]+$/.test(name) ? name : json(name));
  const text = Object.entries(object ?? {}).map(([k, v]) => `${named(k)}=${json(v)}`).join("  ");
  return text.length > 300 ? `${text.slice(0, 299)}…` : text;
}

const pathOf = (url) => (url ?? "").replace(/^\w+:\/\/[^/]*/, "");
export const what = (call) => call.action || call.operation || `${call.method} ${pathOf(call.url)}`;

/** A model and a stdio server have only a made-up URL, which would tell a person nothing. */
export function requestLine({ method, url, operation }) {
  const kind = /^http:\/\/[^/]*\.(model|stdio)\.invalid\//.exec(url)?.[1];
  if (!kind) return el("p", el("code", el("strong", method), " ", url));
  return el("p", el("code", el("strong", operation || method)), kind === "model" ? ", proposed by the model" : ", over stdio");
}

/** What its name leaves out: an action's alone does not say which thing its path names. */
export function particulars(call) {
  const hasPath = call.action && call.url && !call.operation;
  return [hasPath && pathOf(call.url), pairs(call.exact_args ?? call.args)].filter(Boolean).join("  ");
}

/** For a span that a policy has set: 60h, and never 2d. */
export function exactDuration(seconds) {
  const [unit, size] = UNITS.find(([unit, size]) => seconds % size === 0 && (unit !== "d" || seconds > size)) ?? ["s", 1];
  return `${seconds / size}${unit}`;
}

function duration(seconds) {
  const [unit, size] = UNITS.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.max(0, Math.floor(seconds / size))}${unit}`;
}

function relative({ at, ahead }) {
  const age = Date.now() / 1000 + clockOffset - at;
  return ahead ? `in ${duration(-age)}` : `${duration(age)} ago`;
}

export function when(at, ahead = false) {
  const title = new Date(at * 1000).toLocaleString();
  return el("time", { title, "data-at": at, "data-ahead": ahead && "yes" }, relative({ at, ahead }));
}

export function setClock(now) {
  clockOffset = now - Date.now() / 1000;
  for (const node of document.querySelectorAll("time[data-at]")) {
    node.textContent = relative(node.dataset);
  }
}

export function toast(text, tone = "plain") {
  const place = document.getElementById("toast");
  const line = el(`p.${tone}`, { onclick: () => line.remove() }, text);
  // Bad news must outlast the next decision's, as it may come while that one is being typed.
  place.replaceChildren(...[...place.querySelectorAll(".bad")].slice(-2), line);
  setTimeout(() => line.remove(), tone === "bad" ? 30000 : 8000);
}
