// Rollback: first the plan, then a confirmation, then what came of each call.

import { attempt, get, me, post } from "./api.js";
import { ask } from "./dialog.js";
import { badge, el, particulars, table, toast, what } from "./dom.js";

function calls(report, cancelled) {
  return [
    report.calls.length > 0 && table(["Call", "Status", ""], report.calls.map((call) => [
      [el("strong", what(call)), el("div", el("code", particulars(call))), el("div", el("code.muted", call.id))],
      badge(call.status),
      [call.reason, call.requests.map((request) => el("div", el("code", request)))],
    ])),
    report.cancelled.length > 0 && el("p", `${cancelled}: `, el("code", report.cancelled.join(", "))),
  ];
}

export function rollBack(run, to) {
  return attempt(async () => {
    const [path, scope] = [["runs", run, "rollback"], to ? { to } : {}];
    const plan = await get(path, scope);
    const isEmpty = !plan.calls.length && !plan.cancelled.length;
    if (isEmpty) return toast("There is nothing to take back.");
    const note = await ask({
      title: `Roll back ${run}${to ? `, keeping ${to} and all before it` : ""}?`,
      body: [el("p.muted", "This is the plan, newest first. Nothing has been sent."), calls(plan, "Holds to cancel")],
      note: "Why (optional)",
      verb: "Roll back",
      tone: "danger",
    });
    if (note === null) return;
    if (JSON.stringify(await get(path, scope)) !== JSON.stringify(plan)) {
      throw new Error("Nothing was sent: the run has gone on since that plan. Freeze it, and look again.");
    }
    toast("Rolling back…");
    const report = await post(path, { ...scope, by: me.name, note });
    const left = report.calls.filter(({ status }) => status !== "undone").length;
    const title = report.complete ? "Rolled back" : `Not everything could be taken back: ${left} of ${report.calls.length} left`;
    toast(`${title}.`, report.complete ? "good" : "bad");
    ask({ title, body: calls(report, "Holds cancelled") });
  });
}
