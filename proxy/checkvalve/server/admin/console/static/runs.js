// Runs: each one's calls with their causes; freezing, and the way to a rollback.

import { attempt, get, me, post } from "./api.js";
import { ask } from "./dialog.js";
import { badge, button, draw, el, empty, link, pairs, particulars, table, toast, what, when } from "./dom.js";
import { address, goTo, offset, pager, searchBox, searched } from "./listing.js";
import { rollBack } from "./rollback.js";

const PAGE = 50;
const LISTED = 500;
const RELOAD_AFTER = 30000; // a child's call does not show in its parent's entry
const REST = 5; // times as long as a trace took: the server has calls to judge, too
const DECISIONS = { partly_approved: "Approved", approved: "Approved", denied: "Denied", waived: "Waived" };

const named = (run) => (run === "*" ? "everything" : run);

/** `done` puts the server's answer into words. */
async function change(verb, run, question, done, more = () => ({})) {
  const note = await ask({ title: `${question.verb} ${named(run)}?`, ...question });
  if (note === null) return;
  await attempt(async () => toast(...done(await post(["runs", run, verb], { by: me.name, note, ...more() }))));
}

export const freeze = (run) => change("freeze", run, {
  verb: "Freeze",
  tone: "danger",
  body: el("p", "Every further call is refused, on every replica. Calls that were already sent go on."),
  note: "Why (the agent is told this)",
}, ({ known }) => (known ? [`Froze ${named(run)}.`, "good"] : [`There is no such run as ${run}, so nothing was stopped.`, "bad"]));

/** `below` has the freezes of its children. They stay, unless that is asked for. */
export function resume(run, below = []) {
  const too = el("input", { type: "checkbox" });
  const body = below.length > 0 && [frozenBelow(below), el("label.check", too, "Resume these too")];
  return change("resume", run, { verb: "Resume", note: "Why (optional)", body }, ({ resumed, still_frozen: still }) =>
    [`Lifted the freeze on ${resumed.map(named).join(", ")}.${still.length ? ` Still frozen: ${still.map(named).join(", ")}.` : ""}`, "good"],
  () => ({ children: too.checked }));
}

const frozenBelow = (below) => below.map(({ run, by, why }) =>
  el("p.note.wait", el("span", el("a", { href: link("runs", run) }, run), ` has a freeze of its own, by ${by}. ${why}`)));

export function runsPage(main) {
  const find = searchBox("runs", "Search the runs", "A run, an agent, a label or a call's id");
  const [list, turner] = [el("nav.list", { "aria-label": "Runs" }), el("div")];
  const detail = el("section.detail", { "aria-label": "The chosen run" });
  main.replaceChildren(el("div.split", el("div.side", find, list, turner), detail));
  let loaded = {};
  let scrolledTo;

  return async (chosen, callId) => {
    find.follow();
    const [search, from, asked] = [searched(), offset(), location.hash];
    const runs = await get(["runs"], { search, offset: from, limit: PAGE });
    if (location.hash !== asked) return;
    if (!chosen && runs.length) goTo(["runs", (chosen = runs[0].id)]);
    chosen ||= search; // it may be a call's id
    draw(list, [runs, chosen, search, from], () => runs.map((run) => row(run, run.id === chosen)));
    draw(turner, [from, runs.length], () => pager("runs", { from, count: Math.min(runs.length, PAGE), size: PAGE }));
    if (!chosen) return draw(detail, null, () => empty("No run has made a call", "Start one with checkvalve run."));
    const run = await ifKnown(["runs", chosen]);
    const version = JSON.stringify([chosen, run, runs.filter(({ id }) => id.startsWith(`${chosen}.`))]);
    const [start, age] = [Date.now(), Date.now() - loaded.at];
    const isDue = (version !== loaded.version || age > RELOAD_AFTER) && age > REST * loaded.took;
    if (chosen !== loaded.run || isDue) {
      const traced = (await ifKnown(["trace", chosen], { full: 1 })) ?? { calls: [], events: [] };
      loaded = { run: chosen, version, traced, at: Date.now(), took: Date.now() - start };
    }
    const call = loaded.traced.calls.find(({ id, run }) => id === chosen && run !== chosen);
    if (call) return location.replace(link("runs", call.run, call.id));
    draw(detail, [run, chosen, loaded.traced, callId], () => (run ? timeline(run, loaded.traced, callId) : noSuchRun(chosen)));
    if (callId !== scrolledTo) detail.querySelector("li[aria-current]")?.scrollIntoView({ block: "nearest" });
    scrolledTo = callId;
  };
}

async function ifKnown(path, query) {
  try {
    return await get(path, query);
  } catch (error) {
    if (error.status === 404 || error.status === 400) return null;
    throw error;
  }
}

const noSuchRun = (name) => empty("There is no such run",
  [`No run has the id ${name}. If that is an agent's name, `, el("a", { href: address(["runs"], name, 0) }, "search for its runs"), "."]);

/** The writes that rollbacks could not take back, unless a later one did. */
function leftOver(events, byId) {
  const told = new Map(events.flatMap((event) => (event.left ?? []).map((left) => [left.id, left])));
  const left = [...told.values()].filter(({ id }) => !["undone", "failed"].includes(byId.get(id)?.outcome));
  return left.length > 0 && el("section.left",
    el("p.note.bad", `The rollback did not undo ${left.length} of this run's writes:`),
    el("div.scroll", table(null, left.map(({ id, status, reason }) => {
      const call = byId.get(id);
      return [[el("strong", call ? what(call) : id), " ", el("code", call && particulars(call))], [badge(status), " ", reason]];
    }))));
}

function row(run, isChosen) {
  return el("a.row", { href: address(["runs", run.id]), "aria-current": isChosen && "true" },
    el("span.line", el("strong", run.id), run.frozen && badge("frozen"), run.last_at && when(run.last_at)),
    el("span.clip.muted", [run.agent, `${run.calls} calls`, `${run.writes} writes`].filter(Boolean).join(" · ")));
}

function timeline(run, { calls, events }, callId) {
  const { id, frozen, own_freeze: own, frozen_below: below } = run;
  const byId = new Map(calls.map((call) => [call.id, call]));
  const end = Math.max(calls.findIndex((call) => call.id === callId) + 1, 0) || calls.length;
  const first = Math.max(0, Math.min(end - 1, calls.length - LISTED));
  const shown = calls.slice(first, first + LISTED);
  return el("article.card",
    el("div.title", el("h1", id),
      el("div.actions",
        own ? button("Resume", () => resume(id, below)) : button("Freeze", () => freeze(id), { key: "f" }),
        button("Roll back…", () => rollBack(id), { key: "b", tone: "danger" }))),
    el("p.muted", [run.model, pairs(run.labels)].filter(Boolean).join(" · ")),
    frozen && frozen.run !== id && el("p.note.bad", `Frozen by ${frozen.by}, with ${named(frozen.run)}. ${frozen.why}`),
    own && el("p.note.bad", `Frozen by ${own.by}. ${own.why}`),
    frozenBelow(below),
    leftOver(events, byId),
    calls.length === 0 && el("p.muted", "The log has no call of this run."),
    shown.length < calls.length && el("p.hint", `${shown.length} of ${calls.length} calls. `, el("code", "checkvalve trace"), " gives all."),
    el("ol.timeline", shown.map((call) => entry(id, call, byId, call.id === callId))));
}

function entry(run, call, byId, isChosen) {
  const result = badge(call.outcome ?? (call.steps.at(-1).kind === "refused" ? call.verdict : call.steps.at(-1).kind));
  const cause = (id) => {
    const other = byId.get(id);
    return el("a", { href: link("runs", other ? run : id, id) }, other ? what(other) : id);
  };
  const causes = (label, ids) => ids.length > 0 && el("p.muted", label, ids.map((id, at) => [at > 0 && ", ", cause(id)]));
  return el(`li.${result.classList[1]}`, { "aria-current": isChosen && "true" },
    el("div.line",
      el("a", { href: link("runs", run, call.id) }, el("strong", what(call))),
      result,
      call.outcome && call.verdict === "unverified" && badge("unverified"),
      call.undoes && badge("undo"),
      el("span.muted", call.run === run ? call.agent : `${call.agent} in ${call.run}`),
      when(call.at)),
    el("code.clip.muted", particulars(call)),
    call.reason && el("p", call.reason),
    call.shadow && el("p", badge("held", `shadow: ${call.shadow.verdict}`), " ", call.shadow.reason),
    call.steps.filter((step) => step.reviewer).map((step) =>
      el("p.muted", `${DECISIONS[step.kind] ?? "Settled"} by ${step.reviewer}. ${step.note ?? ""}`)),
    causes("Because of ", call.caused_by.filter((id) => id !== call.undoes && id !== call.repeats)),
    causes("Repeats ", call.repeats ? [call.repeats] : []),
    causes("Takes back ", call.undoes ? [call.undoes] : []),
    isChosen && [
      el("p.muted", el("code", call.id), " under policy ", el("code", call.policy ?? "")),
      button("Roll back what came after…", () => rollBack(run, call.id)),
    ]);
}
