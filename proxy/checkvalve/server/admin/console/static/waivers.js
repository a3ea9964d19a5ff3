// Waivers: making one from an item, and the list of them.

import { attempt, get, me, post } from "./api.js";
import { summary } from "./decisions.js";
import { ask } from "./dialog.js";
import { badge, button, draw, el, empty, toast, when } from "./dom.js";
import { address } from "./listing.js";

const isOpen = ({ state }) => state === "active" || state === "pending";
const scope = (w) => [w.action, w.agent && `by ${w.agent}`, w.run && `in ${w.run}`, w.when && `when ${w.when}`].filter(Boolean).join(" ");
const missing = (w) => w.needs.map((need) => `For some holds it still needs the approval of ${need}.`);

/** If the server refuses it, the form comes back as it was filled in, with the cause. */
export async function waive(item) {
  const field = (value, more) => el("input", { value, autocomplete: "off", ...more });
  const [agent, run] = [field(item.agent, { placeholder: "Any" }), field("", { placeholder: "Any" })];
  const [condition, lasts] = [field("", { placeholder: "Always; or such as args.amount <= 5000" }), field("1h", { required: true })];
  const [uses, why] = [field("", { type: "number", min: 1, placeholder: "Any number" }), field("", { required: true, maxlength: 2000, autofocus: true })];
  const action = `${item.api}.${item.action}`;
  for (let problem; ;) {
    const body = [
      el("p", "Later calls like this one are sent without a hold. This one stays in the queue."), summary(item),
      problem && el("p.note.bad", { role: "alert" }, problem),
      el("div.form", el("label", "Only the agent", agent), el("label", "Only the run", run), el("label", "For how long", lasts), el("label", "For how many calls", uses)),
      el("label", "Only when", condition), el("label", "Why", why),
    ];
    if ((await ask({ title: `Waive the holds of ${action}?`, body, verb: "Make the waiver" })) === null) return;
    const given = (input) => input.value.trim() || null;
    try {
      const made = await post(["waivers"], { action, agent: given(agent), run: given(run), when: given(condition),
        for: lasts.value, uses: given(uses) && Number(uses.value), note: why.value });
      return toast([`${made.id} is ${made.state}: ${scope(made)}.`, ...missing(made)].join(" "), made.needs.length ? "wait" : "good");
    } catch (error) {
      if (error.status !== 400 && error.status !== 409) return toast(error.message, "bad");
      problem = error.message;
    }
  }
}

async function change(waiver, verb, label) {
  if ((await ask({ title: `${label} this waiver?`, body: terms(waiver), verb: label })) === null) return;
  await attempt(async () => toast(`${waiver.id} is ${(await post(["waivers", waiver.id, verb])).state}.`, "good"));
}

function terms(w) {
  return [
    el("p", el("code", scope(w))),
    el("p", w.note),
    el("p.muted", `By ${[...new Set([w.author, ...w.approvers])].join(" and ")}, `, when(w.created_at),
      `. Used ${w.used}${w.uses ? ` of ${w.uses}` : ", with no limit"}. `,
      isOpen(w) && ["Expires ", when(w.expires_at, true), "."], w.revoked_by && `Revoked by ${w.revoked_by}.`),
  ];
}

function card(w) {
  const mayJoin = me.role === "reviewer" && w.needs.length > 0 && !w.approvers.some((name) => name.toLowerCase() === me.name.toLowerCase());
  return el("article.card",
    el("div.title", el("h2", el("code", w.id)), badge(w.state)),
    terms(w),
    isOpen(w) && missing(w).map((text) => el("p.note.wait", text)),
    el("div.actions",
      w.used > 0 && el("a", { href: address(["history"], w.id, 0) }, "Its calls"),
      isOpen(w) && mayJoin && button("Approve", () => change(w, "approve", "Approve"), { tone: "primary" }),
      isOpen(w) && button("Revoke", () => change(w, "revoke", "Revoke"), { tone: "danger" })));
}

export function waiversPage(main) {
  const cards = el("div.cards");
  main.replaceChildren(cards);
  return async () => draw(cards, await get(["waivers"], { all: 1 }), (waivers) => (waivers.length
    ? waivers.toReversed().sort((a, b) => isOpen(b) - isOpen(a)).map(card)
    : empty("No waivers", "A waiver approves holds in advance, for a while. Make one from an item of the queue.")));
}
