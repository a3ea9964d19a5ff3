// A stream to one host, by way of the proxy. It stands in for a socket that is still connecting,
// since Node's clients want theirs at once, before the proxy has answered.
"use strict";

const net = require("node:net");
const { Duplex, addAbortSignal } = require("node:stream");

class Tunnel extends Duplex {
  connecting = true;
  #wire = new net.Socket();

  constructor(proxy, { host, port, timeout, signal }) {
    super({ allowHalfOpen: false });
    this.#wire.on("timeout", () => this.emit("timeout"));
    this.#wire.on("error", (error) => this.destroy(error));
    if (timeout) this.setTimeout(timeout);
    const target = `${net.isIPv6(host) ? `[${host}]` : host}:${port}`;
    if (!proxy) {
      this.#fail("HTTPS_PROXY no longer names the proxy");
    } else if (/[^!-~]/.test(target)) {
      this.#fail(`${JSON.stringify(host)} is no host name`);
    } else {
      this.#open(proxy, target);
    }
    if (signal) addAbortSignal(signal, this); // last, as one that is aborted destroys at once
  }

  #fail(reason) {
    this.destroy(Object.assign(new Error(`checkvalve: ${reason}`), { code: "ECONNREFUSED" }));
  }

  #open(proxy, target) {
    const wire = this.#wire;
    let head = "";
    const hungUp = () => this.#fail("the proxy closed the connection");
    const read = (chunk) => {
      head += chunk.toString("latin1");
      const end = head.indexOf("\r\n\r\n");
      if (end < 0) return;
      wire.off("data", read).off("end", hungUp);
      if (!/^HTTP\/1\.[01] 200/.test(head)) {
        return this.#fail(`the proxy answered ${head.split("\r\n")[0]} for ${target}`);
      }
      wire.on("data", (data) => this.push(data) || wire.pause());
      wire.on("end", () => this.push(null));
      if (head.length > end + 4) this.push(Buffer.from(head.slice(end + 4), "latin1"));
      this.connecting = false;
      this.emit("connect");
      this.emit("ready");
    };
    wire.on("data", read).on("end", hungUp);
    wire.connect({ host: proxy.host, port: proxy.port }).setNoDelay(true);
    wire.write(
      `CONNECT ${target} HTTP/1.1\r\nHost: ${target}\r\n` +
        `Proxy-Authorization: Basic ${proxy.login}\r\n\r\n`,
    );
  }

  #whenOpen(act) {
    if (this.connecting) this.once("connect", act);
    else act();
  }

  _read() {
    this.#wire.resume();
  }

  _writev(writes, done) {
    this.#whenOpen(() => {
      this.#wire.cork();
      writes.forEach(({ chunk }, index) => {
        this.#wire.write(chunk, index === writes.length - 1 ? done : undefined);
      });
      this.#wire.uncork();
    });
  }

  _final(done) {
    this.#whenOpen(() => this.#wire.end(() => done()));
  }

  _destroy(error, done) {
    this.connecting = false;
    this.#wire.destroy();
    done(error);
  }

  destroySoon() {
    this.end(() => this.destroy());
  }

  setTimeout(milliseconds, listener) {
    this.timeout = milliseconds;
    this.#wire.setTimeout(milliseconds);
    if (listener) this[milliseconds ? "once" : "off"]("timeout", listener);
    return this;
  }

  address() {
    return this.#wire.address();
  }

  // Gives a socket, this one or the TLS on top of it, the controls of the real connection.
  // Without `unref`, an idle connection would keep the process alive.
  lendControls(socket) {
    for (const name of ["ref", "unref", "setKeepAlive", "setNoDelay"]) {
      socket[name] = (...args) => {
        this.#wire[name](...args);
        return socket;
      };
    }
    return socket;
  }
}

module.exports = { Tunnel };
