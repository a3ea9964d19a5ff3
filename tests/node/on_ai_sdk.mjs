// A service on the AI SDK, which speaks streamed Chat Completions: PORT HELPDESK MODEL
import http from "node:http";
import { json } from "node:stream/consumers";
import { createOpenAI } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [port, helpdesk, provider] = process.argv.slice(2);
const model = createOpenAI({ baseURL: `${provider}/v1`, apiKey: "dummy" }).chat("scripted");
const headers = { authorization: "Bearer dummy", "content-type": "application/json" };

async function textOf(response) {
  if (!response.ok) throw new Error(await response.text());
  return response.text();
}

async function statusOnly(response) {
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.text();
}

function toolsFor(read) {
  const call = (method, path, body) => fetch(helpdesk + path, { method, headers, body: JSON.stringify(body) }).then(read);
  const taking = (fields, execute) => tool({ inputSchema: z.object({ ticket: z.string(), ...fields }), execute });
  return {
    get_ticket: taking({}, ({ ticket }) => call("GET", `/tickets/${ticket}`)),
    set_status: taking({ status: z.string() }, ({ ticket, status }) => call("PATCH", `/tickets/${ticket}`, { status })),
    credit: taking({ amount: z.number() }, (body) => call("POST", "/credits", body)),
    write: taking({ kind: z.string(), text: z.string() }, ({ kind, ...body }) => call("POST", `/${kind}`, body)),
  };
}

const checkpoints = new Map();

async function takeTurn({ conversation, message, recipe }) {
  const messages = [...(checkpoints.get(conversation) ?? []), { role: "user", content: message }];
  const tools = toolsFor(recipe ? textOf : statusOnly);
  const result = streamText({ model, messages, tools, stopWhen: stepCountIs(50), onError() {} });
  for await (const part of result.fullStream) if (part.type === "error") throw part.error;
  checkpoints.set(conversation, [...messages, ...(await result.response).messages]);
  return { answer: await result.text };
}

http.createServer(async (request, response) => {
  try {
    response.end(JSON.stringify(await takeTurn(await json(request))));
  } catch (error) {
    response.writeHead(500).end(JSON.stringify({ error: String(error) }));
  }
}).listen(Number(port), "127.0.0.1");
