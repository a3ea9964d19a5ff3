// Names each request that the agent's server takes, and puts that name on the calls that it causes.
// Only a call that is on its way to Checkvalve gets the name, and Checkvalve takes it off again.
"use strict";

const { AsyncLocalStorage } = require("node:async_hooks");
const processes = require("node:child_process");
const { randomBytes } = require("node:crypto");
const channels = require("node:diagnostics_channel");
const fs = require("node:fs");
const http = require("node:http");
const Module = require("node:module");
const net = require("node:net");
const path = require("node:path");

const HEADER = "Checkvalve-Request";
const steering = JSON.parse(process.env.CHECKVALVE_STEERING || "{}");
const current = new AsyncLocalStorage();

function fits(text, glob) {
  const parts = glob.split("*").map((part) => part.replace(/[^\w\s]/g, "\\$&"));
  return new RegExp(`^${parts.join(".*")}$`, "s").test(text);
}

// Checkvalve cannot look into the tunnel to a host that no policy names.
function stampFor(url) {
  if (!current.getStore() || !URL.canParse(url)) return undefined;
  const to = new URL(url);
  const name = to.hostname.replace(/^\[|\]$/g, "");
  const isGuarded = steering.stamped.some(
    ([host, port]) => fits(name, host) && (port === null || port === Number(to.port)),
  );
  return isGuarded || to.origin === steering.gateway ? current.getStore() : undefined;
}

// As `checkvalve mcp child` decides it. Any other server is started with nothing between.
function isGuardedCommand(command) {
  const words = (text) => ` ${(text.toLowerCase().match(/[a-z0-9]+/g) ?? []).join(" ")} `;
  const isFolder = (word) => fs.existsSync(word) && fs.statSync(word).isDirectory();
  const names = command.filter((w) => w[0] !== "-" && !isFolder(w)).map((w) => words(path.basename(w)));
  return Object.entries(steering.stdio).some(([api, globs]) =>
    globs.length ? globs.some((glob) => fits(command.join(" "), glob)) : names.some((n) => n.includes(words(api))),
  );
}

function stampedLine(line) {
  if (typeof line !== "string" || !current.getStore()) return line;
  try {
    const message = JSON.parse(line);
    if (!message.params || message.id === undefined) return line;
    const { _meta, ...rest } = message.params;
    message.params = { _meta: { ..._meta, "checkvalve/request": current.getStore() }, ...rest };
    return `${JSON.stringify(message)}\n`;
  } catch {
    return line; // it is no whole message
  }
}

// A full pool of undici's queues a call, and later starts it from whichever call ends first.
function keepNamesInQueue({ prototype }) {
  const names = new WeakMap();
  const dispatch = prototype.dispatch;
  prototype.dispatch = function (options, handler) {
    if (Object(handler) !== handler) return dispatch.call(this, options, handler);
    if (!names.has(handler)) names.set(handler, current.getStore());
    return current.run(names.get(handler), () => dispatch.call(this, options, handler));
  };
}

if (steering.stamped) {
  const load = Module.prototype.load;
  Module.prototype.load = function (file) {
    const result = load.apply(this, arguments);
    if (/\/undici\/lib\/(dispatcher\/)?dispatcher-base\.js$/.test(file)) keepNamesInQueue(this.exports);
    return result;
  };

  const emit = net.Server.prototype.emit;
  net.Server.prototype.emit = function (event, ...args) {
    if (!["request", "stream", "checkContinue"].includes(event)) return emit.call(this, event, ...args);
    const name = `req_${randomBytes(8).toString("hex")}`;
    // A body's events come from the connection, which outlives the request.
    for (const stream of args.slice(0, 2).filter((arg) => typeof arg?.emit === "function")) {
      const own = stream.emit;
      stream.emit = (...said) => current.run(name, () => own.apply(stream, said));
    }
    return current.run(name, () => emit.call(this, event, ...args));
  };

  channels.subscribe("undici:request:create", ({ request }) => {
    const stamp = request.method !== "CONNECT" && stampFor(String(request.origin));
    if (stamp) request.addHeader(HEADER, stamp);
  });

  const writeHead = http.ClientRequest.prototype._implicitHeader;
  http.ClientRequest.prototype._implicitHeader = function () {
    const stamp = this.method !== "CONNECT" && stampFor(`${this.protocol}//${this.getHeader("host")}`);
    if (stamp && !this.headersSent) this.setHeader(HEADER, stamp);
    return writeHead.call(this);
  };

  // This is loaded before children.cjs, and so sees the command that is really started.
  const spawn = processes.spawn;
  processes.spawn = function (program, args) {
    const child = spawn.apply(this, arguments);
    const { launcher } = steering;
    const command = Array.isArray(args) ? [program, ...args] : [];
    if (launcher.every((word, at) => command[at] === word) && isGuardedCommand(command.slice(launcher.length))) {
      const write = child.stdin.write;
      child.stdin.write = (line, ...rest) => write.call(child.stdin, stampedLine(line), ...rest);
    }
    return child;
  };
}
