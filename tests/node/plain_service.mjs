// A service that knows nothing of Checkvalve: PORT GUARDED UNGUARDED MCP-COMMAND…
import http from "node:http";
import https from "node:https";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { Agent, request as send } from "undici";

const [port, guarded, unguarded, command, ...args] = process.argv.slice(2);
const mcp = new Client({ name: "service", version: "1" });
await mcp.connect(new StdioClientTransport({ command, args }));
const dispatcher = new Agent({ connections: 2 }); // so that calls wait for each other
const get = (url) => new Promise((done) => https.get(url, (reply) => reply.resume().on("end", done)));

http.createServer((request, response) => {
  request.resume().on("end", async () => {
    await (await fetch(`${guarded}${request.url}/fetch`)).text();
    await get(`${guarded}${request.url}/https`);
    const queued = async () => (await send(`${guarded}${request.url}/queued`, { dispatcher })).body.text();
    await Promise.all([queued(), queued(), queued()]);
    await (await fetch(unguarded)).text();
    await get(unguarded);
    await mcp.callTool({ name: "get_note", arguments: { who: `${request.url}/mcp` } });
    response.end("done");
  });
}).listen(Number(port), "127.0.0.1");
