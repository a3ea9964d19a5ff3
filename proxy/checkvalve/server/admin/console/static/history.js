// What was decided, by whom and with which note, and what came of it.

import { get, refresh } from "./api.js";
import { badge, button, draw, el, empty, fields, link, pairs, requestLine, table, what, when } from "./dom.js";
import { address, filterHelp, goTo, searchBox, searched } from "./listing.js";
import { decisions, pageLink, section } from "./sheet.js";

const PAGE = 50;
const PERIODS = { "Any time": 0, "The last day": 1, "The last 7 days": 7, "The last 14 days": 14 };
const OPEN = ["held", "approved", "unknown"];

export function historyPage(main) {
  let found = {}; // the items so far, with what was asked and where to go on
  let shown = {};
  const restart = () => ((found = {}), (shown = {}), refresh());
  const filter = searchBox("history", "Search the history", "Search: a charge, a name, a note");
  const period = el("select", { "aria-label": "Period", onchange: () => (goTo(["history"]), restart()) },
    Object.entries(PERIODS).map(([label, days]) => el("option", { value: days }, label)));
  const [list, end] = [el("nav.list", { "aria-label": "Decisions" }), el("div.tools")];
  const detail = el("section.detail", { "aria-label": "The chosen decision" });
  const help = filterHelp("reviewer:NAME", "decision:approved", "state:failed");
  main.replaceChildren(el("div.split", el("div.side", filter, help, el("div.tools", period, button("Refresh", restart, { key: "r" })), list, end), detail));

  /** The server searches a part at a time, so it may take several updates to fill the list. */
  async function goOn(mine) {
    const since = Number(period.value) && Date.now() / 1000 - period.value * 86400;
    try {
      const page = await get(["queue", "history"], { ...(mine.asked && { search: mine.asked }), since, after: mine.next, limit: PAGE });
      Object.assign(mine, { items: [...mine.items, ...page.items], next: page.next });
    } catch (error) {
      if (error.status !== 400) throw error;
      Object.assign(mine, { next: null, error: error.message });
    }
  }

  return async (chosen) => {
    filter.follow();
    if (found.asked !== searched()) found = { asked: searched(), items: [], next: "", wanted: PAGE };
    const [mine, place] = [found, location.hash];
    const isShort = () => mine.next !== null && mine.items.length < mine.wanted;
    if (isShort()) await goOn(mine);
    if (mine !== found || place !== location.hash) return;
    if (isShort()) refresh();
    if (!chosen && mine.items.length) goTo(["history", (chosen = mine.items[0].id)]);
    draw(list, [mine.items, chosen, mine.asked], () => mine.items.map((item) => row(item, item.id === chosen)));
    draw(end, [mine.items.length, mine.next, isShort(), mine.asked], () => [
      el("span.hint", isShort() ? "Searching further back…" : `${mine.items.length} found${mine.next ? " so far" : ""}`),
      mine.next && !isShort() && button("Earlier ones", () => ((found.wanted += PAGE), refresh())),
    ]);
    if (!chosen) {
      const title = mine.asked || Number(period.value) ? "No decision matches" : "Nothing has been decided";
      return draw(detail, [title, isShort(), mine.error], () => !isShort() && empty(title, mine.error ?? "Decisions are kept as long as the log is."));
    }
    if (shown.id !== chosen) {
      const [item, calls] = await Promise.all([["queue", "history", chosen], ["trace", chosen]].map((path) =>
        get(path).catch((error) => ([403, 404].includes(error.status) ? null : Promise.reject(error)))));
      shown = { id: chosen, item, steps: calls?.find(({ id }) => id === chosen)?.steps ?? [] };
    }
    draw(detail, shown, ({ item, steps }) => (item ? card(item, steps) : empty("It is not in the queue or its history", chosen)));
  };
}

function row(item, isChosen) {
  const last = item.decisions.at(-1);
  return el("a.row", { href: address(["history", item.id]), "aria-current": isChosen && "true" },
    el("span.line", badge(item.verdict ?? item.state), el("strong", what(item)), when(last.at)),
    item.amount && el("code.amount", item.amount),
    el("code.clip", item.subject),
    el("span.clip.muted", `${last.kind}${last.by && ` by ${last.by}`}${last.note && `: ${last.note}`}`));
}

function card(item, steps) {
  const result = (step) => (step.kind === "refused" ? step.verdict : step.kind);
  return el("article.card",
    el("div.title", el("h1", `${item.api}: ${what(item)}`, badge(item.verdict ?? item.state))),
    el("p.muted", el("code", item.id), ` from ${item.agent} in `, pageLink(item.run, "runs", item.run, item.id), " ", pairs(item.labels)),
    item.why && el("p.note.wait", item.why),
    section("Decided", decisions(item)),
    section("What came of it",
      el("p", badge(item.verdict ?? item.state), item.status && ` ${item.api} answered ${item.status}.`, " ", item.reason,
        OPEN.includes(item.state) && [" ", el("a", { href: link("queue", item.id) }, "It is still in the queue.")]),
      item.upstream_error && el("p.note.bad", el("code", item.upstream_error))),
    section("The call", requestLine(item), fields(item.exact_args ?? item.args)),
    section("Trace", steps.length > 0 && table(null, steps.map((step) =>
      [when(step.at), badge(result(step)), [step.reviewer ?? step.by, step.status, step.reason].filter(Boolean).join(" · ")]))));
}
