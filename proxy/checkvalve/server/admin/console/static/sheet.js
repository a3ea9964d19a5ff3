// One item of the queue: why it waits, what it would change, and all of the call.

import { me } from "./api.js";
import { badge, el, fields, json, link, pairs, particulars, requestLine, table, what, when } from "./dom.js";
import { gauge } from "./limits.js";
import { address } from "./listing.js";

export const section = (title, ...body) => body.flat(Infinity).some(Boolean) && el("section", el("h3", title), body);
const isObject = (value) => Object.getPrototypeOf(value ?? 0) === Object.prototype;
const headers = (pairs) => el("dl.fields.muted", pairs.map(([name, value]) => [el("dt", name), el("dd", value)]));
export const pageLink = (text, ...parts) => (me.role === "admin" ? el("a", { href: link(...parts) }, text) : text);

function heading(item, buttons) {
  if (item.kind === "deadline") {
    const { workflow, key } = item.args;
    return [
      el("div.title", el("h1", workflow, badge("deadline")), el("div.actions", buttons)),
      el("p.note.wait", item.reason),
      el("p", pageLink(key, "workflows", workflow, key), " stays here until its next step, or until an admin moves it."),
    ];
  }
  return [
    el("div.title",
      el("h1", `${item.api}: ${what(item)}`, badge(item.verdict ?? item.state)),
      el("div.actions", buttons)),
    el("p.muted", el("code", item.id), " from ",
      el("a", { href: address(["queue"], `agent:${item.agent}`, 0), title: "Show only this agent's" }, item.agent),
      " in ", pageLink(item.run, "runs", item.run), ", ",
      when(item.created_at), item.state === "held" && ["; expires ", when(item.expires_at, true)], " ", el("code", pairs(item.labels))),
    (item.reason || item.evidence) && el("p.note.wait",
      el("span", item.held_again && el("strong", "Held again, for a new reason. "), item.reason, " ", item.evidence)),
  ];
}

/** What the list knows of an item, while its sheet is on the way. */
export function outline(item, buttons) {
  return el("article.card", heading(item, buttons), fields(item.exact_args ?? item.args), el("p.hint", "Reading the state now…"));
}

export function sheet(item, buttons) {
  if (item.kind === "deadline") return el("article.card", heading(item, buttons));
  const [isOpen, { frozen }] = [["held", "approved"].includes(item.state), item];
  return el("article.card",
    heading(item, buttons),
    isOpen && frozen && el("p.note.bad", `${frozen.run === "*" ? "Everything" : `The run ${frozen.run}`} is frozen, by ${frozen.by}. `,
      `Nothing is sent until it is resumed, and this call waits. ${frozen.why}`),
    item.behind && el("p", "It goes on by itself once ", el("a", { href: link("queue", item.behind) }, item.behind), " is settled."),
    item.upstream_error && el("p.note.bad", el("span", `${item.api} said: `, el("code", item.upstream_error))),
    decisions(item),
    needs(item),
    isOpen && section("It would", item.plan_error && el("p.note.bad", item.plan_error), change(item)),
    el("div.columns", section("The call", request(item)), section("State now", state(item))),
    section("Where its values were seen", origins(item)),
    section("Why, in the agent's words", cause(item)),
    section("Before it, in this run", item.recent.length > 0 && table(null, item.recent.map(earlier))));
}

function origins({ origins = [] }) {
  return origins.length > 0 && table(null, origins.map(({ value, seen, came }) =>
    [el("code", json(value)), came ? el("span.muted", seen) : el("strong", seen)]));
}

function cause({ link, cause }) {
  if (link?.among) return el("p.muted", `Not known, as the call may be part of: ${link.among.join(", ")}`);
  const said = (who, words) => words && [el("dt", who), el("dd", el("q", words))];
  return cause && [
    el("dl.fields", said("The user", cause.user), said("The model", cause.said),
      cause.proposal && [el("dt", "It proposed"), el("dd", el("code", `${json(cause.proposal.name)} with ${json(cause.proposal.args)}`))]),
    el("p.hint", "The agent sent these words, and nothing has checked them. Decide on the call itself."),
  ];
}

export function decisions(item) {
  return item.decisions.map(({ kind, by, note, at, waiver }) =>
    el("p", badge(kind), by && ` by ${by}`, waiver && ` with ${waiver}`, `, ${new Date(at * 1000).toLocaleString()}`, note && [": ", el("q", note)]));
}

function needs({ state, needs, approvers, cannot_approve, frozen, behind }) {
  const who = me.role === "admin" ? " Sign in with a reviewer's token to give one." : " You cannot give one.";
  return state === "held" && needs && el("p",
    `${approvers.length ? "Still needs" : "Needs"} the approval of ${needs}.`,
    cannot_approve && !frozen && !behind && el("span.muted", who));
}

function change(item) {
  const edits = (item.resources ?? []).map(({ resource, deletes, sets }) => [
    deletes && el("p", el("del", "Delete"), " ", el("code", resource)),
    sets.length > 0 && el("div.diff", table([resource, "now", "after"], sets.map((field) =>
      [field.field, "from" in field && el("del", json(field.from)), el("ins", json(field.to))]))),
  ]);
  return [
    edits,
    (item.steps ?? []).map((step) => el("p", "Move ", pageLink(step.key, "workflows", step.workflow, step.key),
      ` in ${step.workflow} from `, el("del", step.from), " to ", el("ins", step.to))),
    (item.limits ?? []).filter((share) => share.adds).map((share) =>
      gauge([share.limit, share.per].filter(Boolean).join(" for "), share.used, share.max, share.adds)),
    item.irreversible && el("p", badge("irreversible", "no undo"), " ", item.irreversible),
  ];
}

function request(item) {
  const body = "body" in item ? item.body : item.exact_args ?? item.args;
  // The schema has given a form's fields their types.
  const typed = ([name, value]) => [name, json(item.args[name]) === value ? item.args[name] : value];
  return [
    requestLine(item),
    isObject(body) ? fields(Object.fromEntries(Object.entries(body).map(typed))) : body !== null && el("p", el("code", json(body))),
    (item.rounded ?? []).map((name) => el("p.note.wait", `${name} is sent as a number, with these digits. The rules saw it rounded.`)),
    item.headers && [headers(item.notable_headers), el("details", el("summary", "All headers"), headers(item.headers))],
  ];
}

function state(item) {
  if (item.state_error) return [el("p.note.bad", item.state_error), el("p.muted", "Earlier it was:"), fields(item.stale_state)];
  return (item.resources ?? []).map((entry) => [
    el("p", el("code", el("strong", entry.resource)), entry.state === null && " does not exist"),
    entry.changes.length > 0 && el("p.note.bad",
      `Changed since it was held: ${entry.changes.join("; ")}. An approval would end as stale.`),
    fields(entry.key_fields),
    entry.state !== null && el("details", el("summary", `All of ${entry.resource}`),
      fields(isObject(entry.state) ? entry.state : { value: entry.state })),
  ]);
}

function earlier(event) {
  const result = event.kind === "refused" ? event.verdict : event.kind;
  return [when(event.at), [el("strong", what(event)), " ", el("code", particulars(event))], badge(result)];
}
