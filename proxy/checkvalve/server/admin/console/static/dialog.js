// Confirmations. Text that was typed for something else ends with Enter, so Enter confirms only a
// denial. Anything else takes a click or Ctrl+Enter, and no stream of typing holds either.

import { button, el } from "./dom.js";

/** Resolves to the note, or to null if it was cancelled. With no `verb` it only informs. */
export function ask({ title, body, note, verb, tone = "primary", enterConfirms, needsNote }) {
  return new Promise((resolve) => {
    // At once, and not at the "close" event: the very next key must find the page as it will be.
    const end = (answer) => {
      dialog.close();
      dialog.remove();
      resolve(answer);
    };
    const confirm = () => form.reportValidity() && end(input?.value ?? "");
    const input = note && el("input", { maxlength: 2000, autocomplete: "off", autofocus: true, required: needsNote });
    const cancel = button(verb ? "Cancel" : "Close", () => end(null));
    // The second half of a double click was meant for the button that opened this.
    const yes = verb && button(verb, (event) => event.detail < 2 && confirm(), { tone });
    const hint = el("p.hint", verb && `${enterConfirms ? "Enter" : "Ctrl+Enter"} confirms, and Esc cancels.`);
    const form = el("form", { onsubmit: (event) => event.preventDefault() },
      el("h2", title), body, input && el("label", note, input), el("div.actions", hint, cancel, yes));

    const onkey = (event) => {
      const presses = event.key === "Enter" || (event.key === " " && event.target === yes);
      if (!verb || !presses || event.isComposing) return;
      const isChord = event.key === "Enter" && (event.ctrlKey || event.metaKey);
      if (event.target === cancel && !isChord) return;
      event.preventDefault();
      if (event.type !== "keydown" || event.repeat) return;
      if (isChord || enterConfirms) confirm();
      else hint.className = "note wait";
    };
    const dialog = el("dialog", { "aria-label": title, onkeydown: onkey, onkeyup: onkey, onclose: () => end(null) }, form);
    document.body.append(dialog);
    dialog.showModal();
  });
}
