// A bot's turn with @slack/web-api as it comes: the base URL is the first argument.
import { WebClient } from "@slack/web-api";

const slack = new WebClient(`xoxb-${crypto.randomUUID()}`, { slackApiUrl: process.argv[2] });
const thread = { channel: "C1", thread_ts: "1.000001" };

await slack.reactions.add({ channel: "C1", timestamp: thread.thread_ts, name: "eyes" });
const stream = slack.chatStream({ ...thread, buffer_size: 1 });
for (const piece of ["Here ", "it ", "is"]) await stream.append({ markdown_text: piece });
await stream.stop();
await slack.filesUploadV2({ channel_id: "C1", filename: "report.txt", content: "All is well." });

// With any status but 200, the client would retry this for half an hour.
await slack.chat.delete({ channel: "C1", ts: "1.000001" }).catch((error) => console.log(error.message));
