// What long lists share: a search that is kept in the address, and a pager.

import { refresh } from "./api.js";
import { amount, button, el, link } from "./dom.js";

const query = () => new URLSearchParams(location.hash.split("?")[1]);
export const chosenId = () => decodeURIComponent(location.hash.split("?")[0].split("/")[2] ?? "") || undefined;
export const searched = () => query().get("q") ?? "";
export const offset = () => Math.max(0, parseInt(query().get("from")) || 0);

export function address(parts, q = searched(), from = offset()) {
  const given = new URLSearchParams({ ...(q && { q }), ...(from && { from }) }).toString();
  return link(...parts) + (given && `?${given}`);
}

/** With no step in the browser's history. */
export const goTo = (...where) => history.replaceState(null, "", address(...where));

/** A new search starts at the top of the page, with nothing chosen. */
export function searchBox(page, label, placeholder, changed = () => {}) {
  const oninput = () => {
    goTo([page], input.value.trim(), 0);
    changed();
    refresh();
  };
  const input = el("input", { type: "search", placeholder, "aria-label": label, "aria-keyshortcuts": "/", oninput,
    onclick: () => input.focus(), onkeydown: (event) => event.key === "Enter" && input.blur() });
  input.follow = () => input.value.trim() !== searched() && (input.value = searched());
  return input;
}

/** Without a `total`, a full page is taken to have a next one. */
export function pager(page, { from, count, size, total }) {
  const turn = (to) => () => {
    goTo([page], searched(), Math.max(0, to));
    refresh();
  };
  const hasNext = total === undefined ? count >= size : from + size < total;
  const of = total === undefined ? "" : ` of ${amount(total)}`;
  return (from > 0 || hasNext) && el("div.pager",
    button("Previous", turn(from - size), { disabled: from === 0 }),
    el("span.hint", count ? `${amount(from + 1)} to ${amount(from + count)}${of}` : "No more"),
    button("Next", turn(from + size), { disabled: !hasNext }));
}

export const filterHelp = (...more) => el("details.hint", el("summary", "How to filter"),
  el("p", "Every word must be there, whole. For one field, write ",
    ["agent:NAME", "run:ID", "action:NAME", "label:KEY=VALUE", "arg:NAME=VALUE", ...more].map((text) => [el("code", text), " "])));
