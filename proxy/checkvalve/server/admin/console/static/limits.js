// Limits, as gauges.

import { get } from "./api.js";
import { amount, badge, draw, el, empty, exactDuration } from "./dom.js";
import { offset, pager, searchBox, searched } from "./listing.js";

const NEARLY_FULL = 0.8;
const PAGE = 20;
const THEN = { hold: ["held", "then hold"], block: ["blocked", "then block"], freeze: ["frozen", "then freeze"] };

/** `adds` is what a held call would put on top. */
export function gauge(label, used, max, adds = 0) {
  const total = used + adds;
  const tone = total >= max ? "bad" : total >= NEARLY_FULL * max ? "wait" : "good";
  const figures = `${amount(used)}${adds ? ` + ${amount(adds)}` : ""} of ${amount(max)}`;
  const part = (selector, value) => {
    const node = el(selector);
    node.style.width = `${(100 * value) / (Math.max(max, total) || 1)}%`;
    return node;
  };
  const meter = { role: "meter", "aria-label": label, "aria-valuemin": 0, "aria-valuemax": max,
                  "aria-valuenow": Math.min(total, max), "aria-valuetext": figures };
  return el("div.gauge",
    el("span.line", el("span.clip", label), el("span.figures", figures)),
    el(`div.bar.${tone}`, meter, part("span", used), part("span.adds", adds)));
}

export function limitsPage(main) {
  const [find, cards, turner] = [searchBox("limits", "Search the counters", "Search the counters"), el("div.cards"), el("div")];
  main.replaceChildren(el("div.stack", find, cards, turner));
  return async () => {
    find.follow();
    const [search, from] = [searched(), offset()];
    const limits = await get(["limits"], { search, offset: from, limit: PAGE });
    const total = Math.max(0, ...limits.map((limit) => limit.total));
    draw(cards, [limits, search, from], () => (limits.length ? limits.map((limit) => card(limit, search || from)) : empty("No limits", "The policies set none.")));
    draw(turner, [from, total], () => pager("limits", { from, count: Math.max(0, Math.min(PAGE, total - from)), size: PAGE, total }));
  };
}

function card({ limit, max, window, then, sum, per, counters, total, complete }, isNarrowed) {
  return el("article.card",
    el("div.title", el("h2", limit), badge(...(THEN[then] ?? [then]))),
    el("p.muted", `At most ${amount(max)} `, sum ? ["of ", el("code", sum)] : "calls",
      window && ` in ${exactDuration(window)}`, per.length > 0 && [", per ", el("code", per.join(", "))]),
    !complete && el("p.note.wait", "The log is still being read, so counters may be missing."),
    counters.map((counter) => gauge(counter.per || "In all", counter.used, max)),
    total > counters.length && el("p.hint", `${counters.length} of ${amount(total)} counters, the fullest first`),
    total === 0 && el("p.hint", isNarrowed ? "No counter matches." : "No call has used it."));
}
