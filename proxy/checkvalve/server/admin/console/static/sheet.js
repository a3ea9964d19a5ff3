// One item of the queue: why it waits, what it would change, and all of the call.

import { me } from "./api.js";
import { badge, el, fields, json, link, particulars, table, what, when } from "./dom.js";
import { gauge } from "./limits.js";

const section = (title, ...body) => body.flat(Infinity).some(Boolean) && el("section", el("h3", title), body);
const isObject = (value) => Object.getPrototypeOf(value ?? 0) === Object.prototype;
const headers = (pairs) => el("dl.fields.muted", pairs.map(([name, value]) => [el("dt", name), el("dd", value)]));
const pageLink = (text, ...parts) => (me.role === "admin" ? el("a", { href: link(...parts) }, text) : text);

export function sheet(item, buttons) {
  if (item.kind === "deadline") {
    const { workflow, key } = item.args;
    return el("article.card",
      el("div.title", el("h1", workflow, badge("deadline"))),
      el("p.note.wait", item.reason),
      el("p", pageLink(key, "workflows", workflow, key), " stays here until it moves, or until ",
        el("code", "checkvalve workflows set"), " moves it."));
  }
  const isOpen = ["held", "approved"].includes(item.state);
  return el("article.card",
    el("div.title",
      el("h1", `${item.api}: ${what(item)}`, badge(item.verdict ?? item.state)),
      el("div.actions", buttons)),
    el("p.muted", el("code", item.id), ` from ${item.agent} in `, pageLink(item.run, "runs", item.run), ", ",
      when(item.created_at), item.state === "held" && ["; expires ", when(item.expires_at, true)]),
    (item.reason || item.evidence) && el("p.note.wait",
      el("span", item.held_again && el("strong", "Held again, for a new reason. "), item.reason, " ", item.evidence)),
    item.behind && el("p", "It goes on by itself once ", el("a", { href: link("queue", item.behind) }, item.behind), " is settled."),
    approvals(item),
    isOpen && section("It would", change(item)),
    el("div.columns", section("The call", request(item)), section("State now", state(item))),
    section("Before it, in this run", item.recent.length > 0 && table(null, item.recent.map(earlier))));
}

function approvals({ state, needs, approvers, reviewer, note }) {
  if (state !== "held") return reviewer && el("p", `Decided by ${approvers.join(", ") || reviewer}. ${note ?? ""}`);
  return needs && el("p",
    approvers.map((name) => [badge("approved", `✓ ${name}`), " "]),
    `${approvers.length ? "Still needs" : "Needs"} the approval of ${needs}.`,
    me.role === "admin" && el("span.muted", " Sign in with a reviewer's token to give one."));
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
  const body = "body" in item ? item.body : item.args;
  // The schema has given a form's fields their types.
  const typed = ([name, value]) => [name, json(item.args[name]) === value ? item.args[name] : value];
  return [
    el("p", el("code", el("strong", item.method), " ", item.url)),
    isObject(body) ? fields(Object.fromEntries(Object.entries(body).map(typed))) : body !== null && el("p", el("code", json(body))),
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
