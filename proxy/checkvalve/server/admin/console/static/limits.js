// Limits, as gauges.

import { get } from "./api.js";
import { amount, badge, draw, duration, el, empty } from "./dom.js";

const NEARLY_FULL = 0.8;
const LISTED = 20;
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
  const cards = el("div.cards");
  main.replaceChildren(cards);
  return async () => draw(cards, await get(["limits"]), (limits) =>
    limits.length ? limits.map(card) : empty("No limits", "The policies set none."));
}

function card({ limit, max, window, then, sum, per, counters }) {
  return el("article.card",
    el("div.title", el("h2", limit), badge(...(THEN[then] ?? [then]))),
    el("p.muted", `At most ${amount(max)} `, sum ? ["of ", el("code", sum)] : "calls",
      window && ` in ${duration(window)}`, per.length > 0 && [", per ", el("code", per.join(", "))]),
    counters.slice(0, LISTED).map((counter) => gauge(counter.per || "In all", counter.used, max)),
    counters.length > LISTED && el("p.hint", `and ${counters.length - LISTED} that are less full`),
    counters.length === 0 && el("p.hint", "No recent call has used it."));
}
