// The open items, and a reviewer's decisions on the chosen one.

import { attempt, get, me, post, refresh } from "./api.js";
import { ask } from "./dialog.js";
import { badge, button, draw, el, empty, link, pairs, particulars, toast, what, when } from "./dom.js";
import { sheet } from "./sheet.js";

const LISTED = 300;

export function queuePage(main) {
  const filter = el("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput: refresh });
  const list = el("nav.list", { "aria-label": "Open items" });
  const detail = el("section.detail", { "aria-label": "The chosen item" });
  const hint = el("p.hint", el("kbd", "j"), el("kbd", "k"), " next and previous");
  main.replaceChildren(el("div.split", el("div.side", filter, list, hint), detail));
  let loaded = null;

  return async (chosen) => {
    const items = me.queue.filter((item) => searchText(item).includes(filter.value.toLowerCase()));
    if (me.queue.some(({ id }) => id === chosen) && !items.some(({ id }) => id === chosen)) chosen = undefined;
    // Once an item is on show, it stays there, whatever comes and goes in the list.
    if (!chosen && items.length) history.replaceState(null, "", link("queue", (chosen = items[0].id)));
    draw(list, [items, chosen], () => [
      items.slice(0, LISTED).map((item) => row(item, item.id === chosen)),
      items.length > LISTED && el("p.hint", `and ${items.length - LISTED} more`),
    ]);
    if (!chosen) {
      loaded = null;
      return draw(detail, null, () => empty("Nothing is waiting", "Held calls and unknown outcomes appear here."));
    }
    // A sheet costs the upstream a read, so it is loaded again only when its item changes.
    const version = JSON.stringify([chosen, me.queue.find((item) => item.id === chosen)]);
    if (version === loaded) return;
    draw(detail, "loading", () => el("p.hint", "Reading the state now…"));
    try {
      const item = await get(["queue", chosen]);
      const reload = () => ((loaded = null), refresh());
      draw(detail, item, () => sheet(item, buttons(item, reload)));
    } catch (error) {
      if (error.status !== 404) throw error;
      draw(detail, chosen, () => empty("It is not in the queue", error.message));
    }
    loaded = version;
  };
}

function searchText(item) {
  const { id, kind, api, action, operation, url, agent, run, reason, args } = item;
  return [id, kind, api, action, operation, url, agent, run, reason, pairs(args)].join(" ").toLowerCase();
}

function row(item, isChosen) {
  const state = item.state === "approved" ? "approved" : item.kind;
  return el("a.row", { href: link("queue", item.id), "aria-current": isChosen && "true" },
    el("span.line", badge(state), el("strong", item.kind === "deadline" ? item.args.workflow : what(item)), when(item.created_at)),
    el("code.clip", particulars(item)),
    el("span.clip.muted", item.reason));
}

function buttons(item, reload) {
  const choice = (label, options, verb, question, extra) =>
    button(label, () => decide(item, verb, { verb: label, tone: options.tone, ...question }, extra), options);
  const settle = { title: "Have you checked at the upstream?", note: "How you know (optional)" };
  const disabled = item.needs && (me.role === "admin" || item.approvers.includes(me.name));
  return [
    item.state === "held" && !item.behind && choice("Approve", { key: "a", tone: "primary", disabled }, "approve",
      { title: "Approve this call?", note: "Note (optional)" }, { revision: item.revision }),
    item.state === "held" && choice("Deny", { key: "d", tone: "danger" }, "deny",
      { title: "Deny this call?", enterConfirms: true, note: "Note for the agent (optional)" }),
    item.state === "unknown" && [
      choice("It took effect", { key: "y", tone: "primary" }, "resolve", settle, { outcome: "applied" }),
      choice("It had no effect", { key: "n", tone: "danger" }, "resolve", settle, { outcome: "failed" }),
    ],
    button("Refresh", reload, { key: "r" }),
  ];
}

async function decide(item, verb, question, extra) {
  const isChosen = () => location.hash === link("queue", item.id);
  if (!isChosen()) return; // the next one is on its way to the screen
  const body = [el("p", el("strong", what(item)), ` by ${item.agent}: `, el("code", particulars(item))), el("p.muted", item.reason)];
  const note = await ask({ ...question, body });
  if (note === null) return;
  const next = document.querySelector("a.row[aria-current] + a.row");
  await attempt(async () => {
    toast("Waiting for the outcome…");
    const result = await post(["queue", item.id, verb], { note, ...extra });
    const [text, tone] = outcome(result, verb);
    toast(`${item.id}: ${text}`, tone);
    if (tone === "good" && isChosen()) location.hash = next?.getAttribute("href") ?? link("queue");
  });
}

function outcome(item, verb) {
  if (verb !== "approve") return [verb === "deny" ? "denied, and not sent." : `recorded as ${item.state}.`, "good"];
  if (item.state === "held" && item.approvers.length) return [`approved. It still needs ${item.needs}.`, "good"];
  if (item.state === "held") return [`not sent: held again. ${item.reason}`, "bad"];
  if (item.state === "approved" && item.release === "retry") {
    return ["approved. It is sent when the agent next makes the same call.", "good"];
  }
  if (item.state === "approved") return [`approved, but not sent yet. ${item.reason}`, "bad"];
  if (item.state === "applied" && !item.verdict) return [`sent and applied; ${item.api} answered ${item.status}.`, "good"];
  const wasSent = item.verdict ? item.verdict === "unverified" : item.sent_at;
  return [`${wasSent ? "sent, and" : "not sent:"} ${item.verdict ?? item.state}. ${item.reason}`, "bad"];
}
