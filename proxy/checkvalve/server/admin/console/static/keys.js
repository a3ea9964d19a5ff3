// Keyboard shortcuts. A key that is no shortcut here and now shows that someone is typing text, so
// the keys after it are no shortcuts either, until Enter, Esc, a click or a pause.

const PAUSE = 1500;
const notice = document.getElementById("typing");
let timer;

function setTyping(isTyping) {
  notice.hidden = !isTyping;
  clearTimeout(timer);
  if (isTyping) timer = setTimeout(setTyping, PAUSE, false);
}

function step(by) {
  const rows = [...document.querySelectorAll("a.row")];
  const at = rows.findIndex((row) => row.getAttribute("href") === location.hash);
  const row = rows[(at < 0 ? rows.findIndex((each) => each.ariaCurrent) : at) + by];
  row?.focus();
  row?.click();
}

function onKey(event) {
  const { key, target } = event;
  const isForAField = target.matches("input:not([type=checkbox]), select, dialog, dialog *");
  if (isForAField || document.querySelector("dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  const isTyping = !notice.hidden;
  if (key.length > 1) {
    if (key === "Enter" && isTyping) event.preventDefault();
    if (key === "Enter" || key === "Escape") setTyping(false);
    return;
  }
  if (key === " " && !isTyping) return;
  event.preventDefault();
  const control = [...document.querySelectorAll("[aria-keyshortcuts]:not(:disabled)")]
    .find((node) => node.ariaKeyShortcuts === key);
  if (isTyping || !(control || "jk".includes(key))) setTyping(true);
  else if (!control) step(key === "j" ? 1 : -1);
  else if (!event.repeat) control.click();
}

addEventListener("keydown", onKey);
addEventListener("pointerdown", () => setTyping(false));
