// The admin API. The session lasts as long as the tab, and goes in a header: there is no cookie.

import { toast } from "./dom.js";

const STORED_AS = "checkvalve-session";
const LONGEST_READ = 30000; // a decision has no limit: it waits for the upstream

export const me = {};
export const isSignedIn = () => sessionStorage.getItem(STORED_AS) !== null;
export const refresh = () => dispatchEvent(new Event("refresh"));

// An id of 19 digits must be shown as the agent sent it, and not as the nearest float.
function exactly(_, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  if (!isRounded) return value;
  return context && JSON.rawJSON ? JSON.rawJSON(context.source) : `about ${value}`;
}

async function call(method, path, { query, body, token } = {}) {
  const search = query ? `?${new URLSearchParams(query)}` : "";
  const response = await fetch(`../v1/${path.map(encodeURIComponent).join("/")}${search}`, {
    method,
    signal: method === "GET" ? AbortSignal.timeout(LONGEST_READ) : null,
    body: body && JSON.stringify(body),
    headers: {
      Authorization: `Bearer ${token ?? sessionStorage.getItem(STORED_AS)}`,
      "Content-Type": "application/json",
    },
  }).catch(() => {
    const doubt = method === "POST" ? " It may have acted all the same." : "";
    throw new Error(`The server does not answer.${doubt}`);
  });
  const text = await response.text();
  if (response.ok) return JSON.parse(text, exactly);
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const message = (isJson && JSON.parse(text).error) || `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export const get = (path, query) => call("GET", path, { query });
export const post = (path, body = {}) => call("POST", path, { body });

/** Does what a person asked for, and tells them if it could not be done. */
export async function attempt(work) {
  try {
    await work();
  } catch (error) {
    toast(error.message, "bad");
  }
  refresh();
}

export async function signInWithTicket(ticket) {
  const { session } = await call("POST", ["console", "login"], { token: ticket });
  sessionStorage.setItem(STORED_AS, session);
}

export async function signInWithToken(token) {
  if (!/^[ -~]+$/.test(token)) throw new Error("A token is one line of ASCII.");
  const { ticket } = await call("POST", ["console", "tickets"], { token });
  await signInWithTicket(ticket);
}

export const forgetSession = () => sessionStorage.removeItem(STORED_AS);
