// Runs in the agent's Node (20 or later), whose HTTP clients ignore proxy variables.
//
// Each connection that an HTTP client opens becomes a tunnel through the proxy. Working below the
// clients leaves their agents, pools and TLS options as they are. Other connections, such as a
// database's, are left alone.
"use strict";

const channels = require("node:diagnostics_channel");
const http = require("node:http");
const http2 = require("node:http2");
const https = require("node:https");
const { syncBuiltinESMExports } = require("node:module");
const net = require("node:net");
const tls = require("node:tls");
const { domainToASCII } = require("node:url");
const { Tunnel } = require("./tunnel.cjs");
require("./requests.cjs");
require("./children.cjs");

const proxy = parseProxy(process.env.HTTPS_PROXY);
const direct = new WeakSet(); // TCP sockets that do not lead to the proxy
let insideClient = false;
let undiciPort = null; // the port that undici is about to connect to

function parseProxy(text) {
  if (!URL.canParse(text)) return null;
  const url = new URL(text);
  const login = decodeURIComponent(`${url.username}:${url.password}`);
  return {
    host: unbracketed(url.hostname),
    port: Number(url.port || 80),
    login: Buffer.from(login).toString("base64"),
  };
}

function unbracketed(host) {
  return host.replace(/^\[(.*)\]$/, "$1");
}

// The forms that `net.connect` and `tls.connect` take, as one object.
function optionsOf(args) {
  const [first, second] = args;
  const options = Object.assign({}, ...args.filter((arg) => typeof arg === "object"));
  if (typeof first === "object") return options;
  if (Number.isNaN(Number(first))) return { ...options, path: first };
  return { port: first, ...(typeof second === "string" && { host: second }), ...options };
}

// Null for a unix socket, and for a client that goes to the proxy by itself, as axios does.
function destination(options) {
  if (options.path || options.socket) return null;
  const name = unbracketed(options.host || "localhost");
  const host = /[^\0-\x7f]/.test(name) ? domainToASCII(name) : name;
  const port = Number(options.port);
  return host === proxy?.host && port === proxy.port ? null : { host, port };
}

function tunnelFor(options, extra) {
  const target = destination(options);
  if (!target || !(insideClient || target.port === undiciPort)) return null;
  undiciPort = null;
  return new Tunnel(proxy, { ...target, ...extra });
}

function wrap(owner, name, replacement) {
  const original = owner[name];
  owner[name] = function (...args) {
    return replacement.call(this, original, args);
  };
}

function connectPlain(original, args) {
  const options = optionsOf(args);
  const tunnel = tunnelFor(options, { timeout: options.timeout, signal: options.signal });
  if (!tunnel) return original.apply(this, args);
  if (typeof args.at(-1) === "function") tunnel.once("connect", args.at(-1));
  return tunnel.lendControls(tunnel);
}

function connectSecure(original, args) {
  const options = optionsOf(args);
  const listener = args.find((arg) => typeof arg === "function");
  const tunnel = tunnelFor(options);
  if (!tunnel) {
    // axios's own tunnel gives an IP address as the server name, on which newer Nodes throw.
    const socket =
      options.socket && net.isIP(options.servername)
        ? original({ ...options, host: options.servername, servername: undefined }, listener)
        : original.apply(this, args);
    if (direct.has(options.socket)) direct.add(socket);
    return socket;
  }
  let socket;
  try {
    socket = original({ ...options, host: options.host || "localhost", socket: tunnel }, listener);
  } catch (error) {
    tunnel.destroy();
    throw error;
  }
  socket.once("close", () => tunnel.destroy());
  if (options.timeout) socket.setTimeout(options.timeout);
  return tunnel.lendControls(socket);
}

function asClient(original, args) {
  const before = insideClient;
  insideClient = true;
  try {
    return original.apply(this, args);
  } finally {
    insideClient = before;
  }
}

// Node 20's agent keeps its own reference to the function.
if (http.Agent.prototype.createConnection === net.createConnection) {
  wrap(http.Agent.prototype, "createConnection", connectPlain);
}
wrap(net, "connect", connectPlain);
wrap(net, "createConnection", connectPlain);
wrap(tls, "connect", connectSecure);

for (const client of [http, https]) {
  wrap(client, "request", asClient);
  wrap(client, "get", asClient);
  wrap(client.Agent.prototype, "createConnection", asClient);
}
wrap(http.Agent.prototype, "createSocket", asClient);
wrap(http2, "connect", asClient);

// Every copy of undici says this just before it connects: fetch's, the package, a bundled one.
channels.subscribe("undici:client:beforeConnect", ({ connectParams: { port, protocol } }) => {
  undiciPort = Number(port || (protocol === "https:" ? 443 : 80));
  queueMicrotask(() => (undiciPort = null));
});

// A custom agent can open its socket where none of the above sees it. Nothing is sent on that.
function refusal() {
  return new Error("checkvalve: not sent, as this client's own connection goes round the proxy");
}

wrap(net.Socket.prototype, "connect", function (original, args) {
  if (destination(optionsOf(Array.isArray(args[0]) ? args[0] : args))) direct.add(this);
  return original.apply(this, args);
});

wrap(http.ClientRequest.prototype, "onSocket", function (original, args) {
  const [socket] = args;
  if (!direct.has(socket)) return original.apply(this, args);
  const error = refusal();
  this.destroy(error);
  return original.call(this, socket.destroy(), error);
});

channels.subscribe("undici:client:connected", ({ socket }) => {
  if (direct.has(socket)) socket.destroy(refusal());
});

syncBuiltinESMExports();
