// Signs in, shows the page that the address names, and keeps it up to date.

import * as api from "./api.js";
import { button, draw, el, link, setClock, toast, when } from "./dom.js";
import { historyPage } from "./history.js";
import "./keys.js";
import { limitsPage } from "./limits.js";
import { queuePage } from "./queue.js";
import { freeze, resume, runsPage } from "./runs.js";
import { waiversPage } from "./waivers.js";
import { workflowsPage } from "./workflows.js";

const EVERY = 2000;
const PATIENCE = 5000; // a server that hangs must not look like a quiet queue
const PAGES = {
  queue: ["Queue", queuePage],
  runs: ["Runs", runsPage],
  limits: ["Limits", limitsPage],
  workflows: ["Workflows", workflowsPage],
  history: ["History", historyPage],
  waivers: ["Waivers", waiversPage],
};
const [tabs, account, banner, main] =
  ["tabs", "account", "banner", "page"].map((id) => document.getElementById(id));

let shown = null; // the page's name, and its function that brings it up to date
let timer;
let isUpdating = false;
let isWantedAgain = false;

function address() {
  try {
    const [name, ...rest] = location.hash.split("?")[0].slice(2).split("/").map(decodeURIComponent);
    return [pageNames().includes(name) ? name : "queue", ...rest];
  } catch {
    return ["queue"];
  }
}

const pageNames = () => (api.me.role === "admin" ? Object.keys(PAGES) : ["queue", "history", "waivers"]);

function showSignIn(problem) {
  shown = null;
  document.title = "Checkvalve";
  document.querySelector("dialog")?.close();
  for (const part of [tabs, account, banner]) draw(part, null, () => []);
  const token = el("input", { type: "password", autocomplete: "off", required: true });
  const onsubmit = (event) => {
    event.preventDefault();
    api.signInWithToken(token.value.trim()).then(update, (error) =>
      showSignIn(error.status === 401 ? "That token is wrong or revoked." : error.message));
  };
  main.replaceChildren(el("form.card.sign-in", { onsubmit },
    el("h1", "Sign in"),
    el("p", "Run ", el("code", "checkvalve console"), " for a link, or give a token."),
    problem && el("p.note.bad", { role: "alert" }, problem),
    el("label", "Admin or reviewer token", token),
    el("button.primary", "Sign in")));
  token.focus();
}

async function signOut() {
  await api.post(["console", "logout"]).catch((error) => toast(error.message, "bad"));
  api.forgetSession();
  showSignIn();
}

function drawFrame(current, waiting) {
  const { name, role, frozen } = api.me;
  document.title = waiting ? `(${waiting}) Checkvalve` : "Checkvalve";
  draw(tabs, [current, waiting, role], () => pageNames().map((page, at) =>
    el("a", { href: link(page), "aria-current": page === current && "page", "aria-keyshortcuts": at + 1 },
      PAGES[page][0], page === "queue" && waiting > 0 && el("span.count", waiting))));
  draw(account, [name, role, frozen], () => [
    role === "admin" && !frozen && button("Freeze everything", () => freeze("*"), { tone: "risky" }),
    el("span.muted", name === role ? name : `${name} (${role})`),
    button("Sign out", signOut),
  ]);
}

function drawBanner(problem) {
  const { frozen, role } = api.me;
  draw(banner, [problem, frozen], () => [
    problem && el("p.note.bad", `This page may be out of date. ${problem}`),
    frozen && el("p.note.bad",
      el("span", `Everything is frozen, by ${frozen.by} `, when(frozen.at), `. ${frozen.why}`),
      role === "admin" && button("Resume everything", () => resume("*"))),
  ]);
}

function mount() {
  const [name] = address();
  if (shown?.name !== name) shown = { name, update: PAGES[name][1](main) };
}

async function load() {
  const ticket = /^#ticket=(.*)/.exec(location.hash)?.[1];
  if (ticket !== undefined) {
    history.replaceState(null, "", link("queue"));
    try {
      await api.signInWithTicket(ticket);
    } catch (error) {
      if (!api.isSignedIn()) return showSignIn(`Not signed in: ${error.message}.`);
      toast(`Still signed in as before: ${error.message}.`, "bad");
    }
  }
  if (!api.isSignedIn()) return main.querySelector(".sign-in") || showSignIn();
  const [session, queue] = await Promise.all([api.get(["console", "session"]), api.get(["queue", "page"], { limit: 1 })]);
  if (!api.isSignedIn()) return;
  Object.assign(api.me, session);
  setClock(session.now);
  const [name, ...rest] = address();
  drawFrame(name, queue.open);
  if (!location.hash.startsWith(link(name))) history.replaceState(null, "", link(name));
  mount();
  await shown.update(...rest);
  drawBanner();
}

async function update() {
  isWantedAgain = isUpdating;
  if (isUpdating) return;
  isUpdating = true;
  clearTimeout(timer);
  const warning = setTimeout(drawBanner, PATIENCE, "The server does not answer.");
  try {
    await load();
  } catch (error) {
    if (error.status === 401) {
      api.forgetSession();
      showSignIn("Your session has ended.");
    } else {
      drawBanner(error.message);
    }
  }
  clearTimeout(warning);
  isUpdating = false;
  timer = setTimeout(update, isWantedAgain ? 0 : document.hidden ? 5 * EVERY : EVERY);
}

// At once: the buttons of the page that was left must not be there for the next key or click.
addEventListener("hashchange", () => shown && mount());
for (const name of ["hashchange", "refresh", "visibilitychange"]) addEventListener(name, update);
update();
