// Each workflow as a diagram, with the entities that are in it.

import { get } from "./api.js";
import { diagram } from "./diagram.js";
import { badge, draw, el, empty, fields, link, table, when } from "./dom.js";
import { address, offset, pager, searchBox, searched } from "./listing.js";

const PAGE = 50;

export function workflowsPage(main) {
  const [find, cards] = [searchBox("workflows", "Search the entities", "Search by key or state"), el("div.stack")];
  main.replaceChildren(el("div.stack", find, cards));
  return async (name, key) => {
    find.follow();
    const [outlines, machines, chosen] = await Promise.all([
      get(["diagrams"]), get(["workflows"]), key === undefined ? null : get(["workflows", name], { key }),
    ]);
    for (const timed of [...outlines, chosen ?? {}]) delete timed.now;
    draw(cards, [outlines, machines, chosen, searched(), offset()], () => outlines.length
      ? outlines.map((outline) => card(outline,
          machines.filter((machine) => machine.workflow === outline.workflow),
          chosen?.workflow === outline.workflow ? chosen : null))
      : empty("No workflows", "The policies define none."));
  };
}

function card(outline, machines, chosen) {
  const counts = new Map();
  for (const { state } of machines) counts.set(state, (counts.get(state) ?? 0) + 1);
  const [wanted, from] = [searched().toLowerCase(), offset()];
  const found = machines
    .filter(({ key, state }) => key.toLowerCase().includes(wanted) || state.toLowerCase() === wanted)
    .sort((a, b) => b.overdue - a.overdue || b.entered_at - a.entered_at);
  const shown = found.slice(from, from + PAGE);
  return el("article.card",
    el("div.title", el("h1", outline.workflow)),
    el("div.columns",
      el("div.drawing", diagram(outline, counts, chosen?.state)),
      el("div",
        chosen && history(chosen),
        el("h3", "Entities, the overdue first"),
        el("nav.list", { "aria-label": `Entities in ${outline.workflow}` },
          shown.map((machine) => row(machine, machine.key === chosen?.key))),
        pager("workflows", { from, count: shown.length, size: PAGE, total: found.length }),
        found.length === 0 && el("p.hint", machines.length ? "None matches." : "None has made a step."))));
}

function row(machine, isChosen) {
  return el("a.row", { href: address(["workflows", machine.workflow, machine.key]), "aria-current": isChosen && "true" },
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
