// The open items. Only one that is in the list, as it is filtered now, can be decided.

import { get, me, refresh } from "./api.js";
import { approve, deny, denySeveral, move, settle } from "./decisions.js";
import { amount, badge, button, draw, el, empty, link, toast, what, when } from "./dom.js";
import { address, chosenId, filterHelp, goTo, offset, pager, searchBox, searched } from "./listing.js";
import { outline, sheet } from "./sheet.js";
import { waive } from "./waivers.js";

const PAGE = 50;
const MOST_TICKED = 1000;
const OPEN = ["held", "approved", "unknown", "overdue"];

export function queuePage(main) {
  let page = null; // the server's, with the filter that it answers
  let chosen;
  let scrolledTo;
  let loaded = {}; // the chosen item's sheet
  const ticked = new Map();
  const busy = new Set(); // a decision is on its way
  const denied = new Set(); // these leave the list at once, so that the next key meets the next item

  const filter = searchBox("queue", "Filter", "Filter: words, or agent:NAME", () => choose());
  const [count, tools, turner] = [el("p.hint", { "aria-live": "polite" }), el("div.tools"), el("div")];
  const list = el("nav.list", { "aria-label": "Open items" });
  const detail = el("section.detail", { "aria-label": "The chosen item" });
  const hint = el("p.hint.keys", el("kbd", "j"), el("kbd", "k"), " next and previous", el("kbd", "x"), " select");
  main.replaceChildren(el("div.split", el("div.side", filter, filterHelp("kind:unknown"), count, tools, list, turner, hint), detail));

  const isCurrent = () => page?.filter === searched();
  const isOnShow = () => list.isConnected && location.hash.startsWith("#/queue");
  const listed = () => (isCurrent() ? page.items.filter(({ id }) => !denied.has(id)) : []);

  function choose(id) {
    if (!isOnShow()) return;
    chosen = id;
    goTo(id ? ["queue", id] : ["queue"]);
    render();
  }

  function chooseAfter(item) {
    const at = page.items.findIndex(({ id }) => id === item.id);
    const others = [...page.items.slice(at + 1), ...page.items.slice(0, at + 1).reverse()];
    if (chosen === item.id) choose(others.find(({ id }) => id !== item.id && !denied.has(id))?.id);
  }

  // What `decisions` tells of an item, from the confirmation to the outcome.
  const progress = {
    begun(item, isDenial) {
      (isDenial ? denied : busy).add(item.id);
      ticked.delete(item.id);
      if (isDenial) chooseAfter(item);
      render();
    },
    begunAll(items) {
      for (const { id } of items) denied.add(id);
      ticked.clear();
      choose(denied.has(chosen) ? listed()[0]?.id : chosen);
    },
    ended(item, wentWell) {
      const wasBusy = busy.delete(item.id);
      if (!wentWell) denied.delete(item.id);
      if (loaded.id === item.id) loaded.version = null;
      if (wentWell && wasBusy) chooseAfter(item);
    },
  };

  function tick(item, isOn) {
    if (isOn) ticked.set(item.id, item);
    else ticked.delete(item.id);
    render();
  }

  async function tickAll() {
    const asked = searched();
    try {
      const { items, total } = await get(["queue", "page"], { ...(asked && { search: asked }), limit: MOST_TICKED });
      if (asked !== searched()) return;
      for (const item of items) if (item.state === "held") ticked.set(item.id, item);
      if (total > items.length) toast(`Selected among the first ${amount(items.length)} of ${amount(total)}.`);
      render();
    } catch (error) {
      toast(error.message, "bad");
    }
  }

  function row(item) {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      choose(item.id);
    };
    const isChosen = item.id === chosen;
    return el("div.entry",
      item.state === "held" && el("input", { type: "checkbox", checked: ticked.has(item.id), "data-id": item.id,
        "aria-label": `Select ${item.id}`, "aria-keyshortcuts": isChosen && "x", onchange: (event) => tick(item, event.target.checked) }),
      el("a.row", { href: address(["queue", item.id]), "aria-current": isChosen && "true", onclick },
        el("span.line", badge(item.state === "approved" ? "approved" : item.kind),
          el("strong", item.kind === "deadline" ? item.args.workflow : what(item)), when(item.created_at)),
        item.amount && el("code.amount", item.amount),
        el("code.clip", item.subject ?? item.args.key),
        el("span.clip.muted", [item.agent, item.reason].filter(Boolean).join(" · "))));
  }

  /** A denial needs only the row, so it never waits for the sheet. All else does. */
  function buttons(item, hasSheet) {
    const [disabled, waits] = [busy.has(item.id), busy.has(item.id) || !hasSheet];
    const reload = () => ((loaded.version = null), render());
    const isHeld = item.state === "held";
    return [
      isHeld && !item.behind && !item.cannot_approve &&
        button("Approve", () => approve(item, progress), { key: "a", tone: "primary", disabled: waits }),
      isHeld && button("Deny", () => deny(item, progress), { key: "d", tone: "danger", disabled }),
      isHeld && item.action && !item.behind && button("Waive…", () => waive(item), { key: "w", disabled: waits }),
      item.state === "unknown" && [
        button("It took effect", () => settle(item, "applied", progress), { key: "y", tone: "primary", disabled: waits }),
        button("It had no effect", () => settle(item, "failed", progress), { key: "n", tone: "danger", disabled: waits }),
      ],
      item.kind === "deadline" && me.role === "admin" && item.states.length > 0 &&
        button("Move…", () => move(item, progress), { key: "m", tone: "primary", disabled }),
      button("Refresh", reload, { key: "r" }),
    ];
  }

  /** A sheet costs the upstream a read, so it is loaded again only when something has changed. */
  async function load(id, version) {
    const mine = (loaded = { id, version, item: loaded.id === id ? loaded.item : undefined });
    try {
      mine.item = await get(["queue", id]);
    } catch (error) {
      mine.error = error.message;
      if (error.status === 404 && chosen === id && list.isConnected) return location.replace(link("history", id));
    }
    if (loaded === mine) render();
  }

  function render() {
    const items = listed();
    const inList = items.find(({ id }) => id === chosen);
    draw(count, [isCurrent(), page?.total, page?.open, page?.error], () => (isCurrent() ? page.error ?? counted(page) : "Searching…"));
    draw(list, [items, chosen, [...ticked.keys()], searched(), offset()], () => items.map(row));
    const current = list.querySelector("[aria-current]")?.parentNode;
    if (current && scrolledTo !== chosen) { // only the list scrolls, and not the page
      const [top, height] = [current.offsetTop, current.offsetHeight];
      list.scrollTop = Math.min(top, Math.max(list.scrollTop, top + height - list.clientHeight));
      scrolledTo = chosen;
    }
    draw(turner, isCurrent() && [page.offset, page.total], (has) =>
      has && pager("queue", { from: page.offset, count: page.items.length, size: PAGE, total: page.total }));
    draw(tools, [ticked.size, items.length > 0], () => items.length > 0 && (ticked.size
      ? [button(`Deny ${ticked.size} selected`, () => denySeveral([...ticked.values()], progress), { tone: "danger" }),
         button("Clear", () => (ticked.clear(), render()))]
      : button("Select all that match", tickAll)));
    if (!chosen || !isCurrent()) return draw(detail, [isCurrent(), page?.open, page?.total], () => isCurrent() && nothing(page));

    const version = JSON.stringify([chosen, inList, me.stamp]);
    if (version !== loaded.version) load(chosen, version);
    const { item, error } = loaded;
    if (item && !inList && searched() && OPEN.includes(item.state)) return choose(items[0]?.id); // the filter hides it
    draw(detail, [item ?? inList, Boolean(inList), busy.has(chosen), error], () => [
      error && el("p.note.bad", `It could not be read. ${error}`),
      item ? sheet(item, inList && buttons(item, true)) : inList && outline(inList, buttons(inList, false)),
    ]);
  }

  return async (id) => {
    filter.follow();
    if (!isCurrent()) ticked.clear();
    chosen = id;
    const [asked, from] = [searched(), offset()];
    if (page) render();
    const answer = await get(["queue", "page"], { ...(asked && { search: asked }), offset: from, limit: PAGE, around: id ?? "" })
      .catch((error) => {
        if (error.status !== 400) throw error;
        return { items: [], offset: 0, total: 0, error: error.message };
      });
    if (asked !== searched() || from !== offset() || !isOnShow()) return;
    if (answer.offset && !answer.items.length) return goTo(["queue"], asked, 0), refresh();
    if (!isCurrent()) ticked.clear();
    page = { ...answer, filter: asked };
    chosen = chosenId(); // it may have changed meanwhile
    goTo(["queue"], asked, page.offset);
    // Once an item is on show, it stays there, whatever comes and goes in the list.
    choose(chosen ?? listed()[0]?.id);
  };
}

function counted({ filter, total, open }) {
  return filter ? `${amount(total)} of ${amount(open)} match` : `${amount(open)} open`;
}

function nothing({ open, total, error }) {
  if (error) return empty("That filter cannot be used", error);
  if (!open) return empty("Nothing is waiting", "Held calls and unknown outcomes appear here.");
  return !total && empty("No item matches", `Others that wait: ${amount(open)}. A word must be whole.`);
}
