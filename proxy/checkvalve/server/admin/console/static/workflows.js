// Each workflow as a diagram, with the entities that are in it.

import { get } from "./api.js";
import { diagram } from "./diagram.js";
import { badge, draw, el, empty, fields, link, table, when } from "./dom.js";

const LISTED = 100;

export function workflowsPage(main) {
  const cards = el("div.stack");
  main.replaceChildren(cards);
  return async (name, key) => {
    const [outlines, machines, chosen] = await Promise.all([
      get(["diagrams"]), get(["workflows"]), key === undefined ? null : get(["workflows", name], { key }),
    ]);
    for (const timed of [...outlines, chosen ?? {}]) delete timed.now;
    draw(cards, [outlines, machines, chosen], () => outlines.length
      ? outlines.map((outline) => card(outline,
          machines.filter((machine) => machine.workflow === outline.workflow),
          chosen?.workflow === outline.workflow ? chosen : null))
      : empty("No workflows", "The policies define none."));
  };
}

function card(outline, machines, chosen) {
  const counts = new Map();
  for (const { state } of machines) counts.set(state, (counts.get(state) ?? 0) + 1);
  return el("article.card",
    el("div.title", el("h1", outline.workflow)),
    el("div.columns",
      el("div.drawing", diagram(outline, counts, chosen?.state)),
      el("div",
        chosen && history(chosen),
        el("h3", "Entities"),
        el("nav.list", { "aria-label": `Entities in ${outline.workflow}` },
          machines.slice(-LISTED).reverse().map((machine) => row(machine, machine.key === chosen?.key))),
        machines.length > LISTED && el("p.hint", `and ${machines.length - LISTED} that moved earlier`),
        machines.length === 0 && el("p.hint", "None has made a step."))));
}

function row(machine, isChosen) {
  return el("a.row", { href: link("workflows", machine.workflow, machine.key), "aria-current": isChosen && "true" },
    el("span.line", el("strong", machine.key), badge("", machine.state),
      machine.overdue && badge("deadline", "overdue"), !machine.in_policy && badge("blocked", "not in the policy"),
      when(machine.entered_at)));
}

function history(machine) {
  const cause = (step) => (step.run
    ? el("a", { href: link("runs", step.run, step.call) }, `${step.action} by ${step.agent}`)
    : [step.by, step.why].filter(Boolean).join(": "));
  return el("section",
    el("h3", "History"),
    el("p", el("strong", machine.key), ` is ${machine.state}`, machine.due_at && ["; its deadline is ", when(machine.due_at, true)]),
    fields(machine.flow),
    table(null, machine.history.map((step) => [when(step.at), `${step.from} → ${step.to}`, cause(step)])));
}
