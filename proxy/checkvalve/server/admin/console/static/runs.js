// Runs: each one's calls with their causes; freezing, and the way to a rollback.

import { attempt, get, me, post } from "./api.js";
import { ask } from "./dialog.js";
import { badge, button, draw, el, empty, link, pairs, particulars, toast, what, when } from "./dom.js";
import { rollBack } from "./rollback.js";

const LISTED = 500;
const RELOAD_AFTER = 30000; // a child's call does not show in its parent's entry
const REST = 5; // times as long as a trace took: the server has calls to judge, too
const DECISIONS = { partly_approved: "Approved", approved: "Approved", denied: "Denied" };

const named = (run) => (run === "*" ? "everything" : run);

async function change(verb, run, question, done) {
  const note = await ask({ title: `${question.verb} ${named(run)}?`, ...question });
  if (note === null) return;
  await attempt(async () => {
    await post(["runs", run, verb], { by: me.name, note });
    toast(done, "good");
  });
}

export const freeze = (run) => change("freeze", run, {
  verb: "Freeze",
  tone: "danger",
  body: el("p", "Every further call is refused, on every replica. Calls that were already sent go on."),
  note: "Why (the agent is told this)",
}, `Froze ${named(run)}.`);

export const resume = (run) =>
  change("resume", run, { verb: "Resume", note: "Why (optional)" }, `Lifted the freeze on ${named(run)}.`);

export function runsPage(main) {
  const find = el("input", { type: "search", placeholder: "Go to a run or call by its id", "aria-label": "Go to a run or call by its id" });
  const onsubmit = (event) => {
    event.preventDefault();
    if (find.value.trim()) location.hash = link("runs", find.value.trim());
  };
  const list = el("nav.list", { "aria-label": "Runs" });
  const detail = el("section.detail", { "aria-label": "The chosen run" });
  main.replaceChildren(el("div.split", el("div.side", el("form", { onsubmit }, find), list), detail));
  let loaded = {};
  let scrolledTo;

  return async (chosen, callId) => {
    const runs = await get(["runs"]);
    if (!chosen && runs.length) history.replaceState(null, "", link("runs", (chosen = runs[0].id)));
    draw(list, [runs, chosen], () => runs.map((run) => row(run, run.id === chosen)));
    if (!chosen) return draw(detail, null, () => empty("No run has made a call", "Start one with checkvalve run."));
    const family = runs.filter(({ id }) => id === chosen || id.startsWith(`${chosen}.`));
    const version = JSON.stringify([chosen, family]);
    const [start, age] = [Date.now(), Date.now() - loaded.at];
    const isDue = (version !== loaded.version || age > RELOAD_AFTER) && age > REST * loaded.took;
    if (chosen !== loaded.run || isDue) {
      loaded = { run: chosen, version, calls: await trace(chosen), at: Date.now(), took: Date.now() - start };
    }
    const asked = loaded.calls.find((call) => call.id === chosen && call.run !== chosen);
    if (asked) return location.replace(link("runs", asked.run, asked.id));
    const run = family.find(({ id }) => id === chosen) ?? { id: chosen };
    draw(detail, [run, loaded.calls, callId], () => timeline(run, loaded.calls, callId));
    if (callId !== scrolledTo) detail.querySelector("li[aria-current]")?.scrollIntoView({ block: "nearest" });
    scrolledTo = callId;
  };
}

async function trace(run) {
  try {
    return await get(["trace", run]);
  } catch (error) {
    if (error.status === 404 || error.status === 400) return [];
    throw error;
  }
}

function row(run, isChosen) {
  return el("a.row", { href: link("runs", run.id), "aria-current": isChosen && "true" },
    el("span.line", el("strong", run.id), run.frozen && badge("frozen"), run.last_at && when(run.last_at)),
    el("span.clip.muted", [run.agent, `${run.calls} calls`, `${run.writes} writes`].filter(Boolean).join(" · ")));
}

function timeline(run, calls, callId) {
  const { id, frozen } = run;
  const byId = new Map(calls.map((call) => [call.id, call]));
  const end = Math.max(calls.findIndex((call) => call.id === callId) + 1, 0) || calls.length;
  const first = Math.max(0, Math.min(end - 1, calls.length - LISTED));
  const shown = calls.slice(first, first + LISTED);
  return el("article.card",
    el("div.title", el("h1", id),
      el("div.actions",
        frozen?.run === id ? button("Resume", () => resume(id)) : button("Freeze", () => freeze(id), { key: "f" }),
        button("Roll back…", () => rollBack(id), { key: "b", tone: "danger" }))),
    el("p.muted", [run.model, pairs(run.labels)].filter(Boolean).join(" · ")),
    frozen && el("p.note.bad", `Frozen by ${frozen.by}${frozen.run === id ? "" : `, with ${named(frozen.run)}`}. ${frozen.why}`),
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
