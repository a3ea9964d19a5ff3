// A reviewer's decisions: each is confirmed with who asks for what, sent, and its outcome told.

import { attempt, me, post } from "./api.js";
import { ask } from "./dialog.js";
import { el, particulars, table, toast, what } from "./dom.js";

const DENIED_AT_ONCE = 200;

export function summary(item) {
  const facts = { Agent: item.agent, Action: what(item), Subject: item.subject, Amount: item.amount };
  return el("dl.fields.summary", Object.entries(facts).map(([name, value]) => value && [el("dt", name), el("dd", value)]));
}

const about = (item) => [summary(item), el("p.muted", el("code", item.id), " ", el("code", particulars(item))), el("p.muted", item.reason)];

/** `send` gives the words for the outcome, and their tone. */
async function decide(item, progress, question, send) {
  const note = await ask({ body: about(item), ...question });
  if (note === null) return;
  progress.begun(item, question.enterConfirms);
  await attempt(async () => {
    let [text, tone] = [];
    try {
      toast("Waiting for the outcome…");
      [text, tone] = await send(note);
      toast(`${item.id}: ${text}`, tone);
    } finally {
      progress.ended(item, tone === "good");
    }
  });
}

export const approve = (item, progress) => decide(item, progress,
  { title: "Approve this call?", verb: "Approve", note: "Note (optional)" },
  async (note) => outcome(await post(["queue", item.id, "approve"], { note, revision: item.revision })));

export const deny = (item, progress) => decide(item, progress,
  { title: "Deny this call?", verb: "Deny", tone: "danger", note: "Note for the agent (optional)", enterConfirms: true },
  async (note) => (await post(["queue", item.id, "deny"], { note }), ["denied, and not sent.", "good"]));

export const settle = (item, found, progress) => decide(item, progress,
  { title: "Have you checked at the upstream?", note: "How you know (optional)",
    ...(found === "applied" ? { verb: "It took effect" } : { verb: "It had no effect", tone: "danger" }) },
  async (note) => (await post(["queue", item.id, "resolve"], { note, outcome: found }), [`recorded as ${found}.`, "good"]));

export function move(item, progress) {
  const { workflow, key, state } = item.args;
  const to = el("select", { required: true }, el("option"),
    item.states.map((name) => el("option", { value: name }, name === state ? `${name} (with a new deadline)` : name)));
  const body = [el("p", el("strong", key), ` is ${state} in ${workflow}. No call is sent.`), el("label", "New state", to)];
  return decide(item, progress, { title: "Move it by hand?", verb: "Move", note: "Why (optional)", body }, async (note) => {
    await post(["workflows", workflow], { item: item.id, state: to.value, by: me.name, note });
    return [`moved to ${to.value}.`, "good"];
  });
}

export async function denySeveral(items, progress) {
  const agents = new Map();
  for (const { agent } of items) agents.set(agent, (agents.get(agent) ?? 0) + 1);
  const body = [
    el("p", [...agents].map(([agent, count]) => `${count} by ${agent}`).join(", ")),
    el("div.scroll", table(null, items.map((item) => [[`${item.agent}: ${what(item)} `, el("code", item.subject), " ", el("code.amount", item.amount)]]))),
  ];
  const note = await ask({ title: `Deny these ${items.length}?`, body, verb: `Deny ${items.length}`, tone: "danger",
    note: "Note for the agents (optional)", enterConfirms: true });
  if (note === null) return;
  const [done, problems] = [new Set(), []];
  progress.begunAll(items);
  await attempt(async () => {
    try {
      for (let start = 0; start < items.length; start += DENIED_AT_ONCE) {
        const ids = items.slice(start, start + DENIED_AT_ONCE).map(({ id }) => id);
        const { denied, refused } = await post(["queue", "deny"], { ids, note });
        for (const { id } of denied) done.add(id);
        problems.push(...refused.map(({ error }) => `${error}.`));
      }
    } catch (error) {
      problems.unshift(error.message);
    }
    for (const item of items) progress.ended(item, done.has(item.id));
    toast([`Denied ${done.size} of ${items.length}.`, ...problems].join(" "), problems.length ? "bad" : "good");
  });
}

function outcome(item) {
  if (item.state === "held" && item.approvers.length) return [`approved. It still needs ${item.needs}.`, "good"];
  if (item.state === "held") return [`not sent: held again. ${item.reason}`, "bad"];
  if (item.state === "approved" && item.release === "retry") {
    return ["approved. It is sent when the agent next makes the same call.", "good"];
  }
  if (item.state === "approved") return [`approved, but not sent yet. ${item.reason}`, "bad"];
  if (item.state === "applied" && !item.verdict) return [`sent and applied; ${item.api} answered ${item.status}.`, "good"];
  const wasSent = item.verdict ? item.verdict === "unverified" : item.sent_at;
  const said = item.upstream_error ? ` It said: ${item.upstream_error}` : "";
  return [`${wasSent ? "sent, and" : "not sent:"} ${item.verdict ?? item.state}. ${item.reason}${said}`, "bad"];
}
