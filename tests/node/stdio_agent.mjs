// An ordinary agent on the TypeScript SDK. It takes JSON: a list of [command, [[tool, arguments]]].
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const seen = [];
for (const [[command, ...args], calls] of JSON.parse(process.argv[2])) {
  const client = new Client({ name: "agent", version: "1" });
  await client.connect(new StdioClientTransport({ command, args }));
  const results = [(await client.listTools()).tools];
  for (const [name, input] of calls) {
    results.push(await client.callTool({ name, arguments: input }));
  }
  await client.close();
  seen.push(results);
}
console.log(JSON.stringify(seen));
