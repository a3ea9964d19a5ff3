// The MCP SDK starts a stdio server with a filtered environment, in which nothing would steer it.
// So Checkvalve starts it: with the proxy's variables, and with its tools guarded if a policy
// names it.
"use strict";

const processes = require("node:child_process");

const steering = process.env.CHECKVALVE_STEERING;
const spawn = processes.spawn;

// By the caller's name; or, as a bundler may have changed that, by the SDK's very options.
function isFromSdk(options) {
  const stdio = options?.stdio;
  if (!options?.env || !Array.isArray(stdio) || stdio[0] !== "pipe" || stdio[1] !== "pipe") {
    return false;
  }
  const isAlike = options.shell === false && "windowsHide" in options && "cwd" in options;
  return (
    (isAlike && !options.env.CHECKVALVE_STEERING) ||
    /StdioClientTransport/.test(String(new Error().stack))
  );
}

if (steering) {
  processes.spawn = function (command, args, options) {
    if (!Array.isArray(args) || !isFromSdk(options)) return spawn.apply(this, arguments);
    const [program, ...first] = JSON.parse(steering).launcher;
    const env = { ...options.env, CHECKVALVE_STEERING: steering };
    return spawn.call(this, program, [...first, command, ...args], { ...options, env });
  };
}
