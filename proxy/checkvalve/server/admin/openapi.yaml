openapi: 3.1.0
info:
  title: Checkvalve admin API
  version: "1"
  description: >-
    Times are Unix seconds. Secrets and a policy's `redact` fields are masked.
    A body with a field that is not described here gets 400, and so does a POST with a query.
servers: [{url: "http://127.0.0.1:8082"}]
security: [{admin: []}]

paths:
  /healthz:
    get:
      operationId: health
      tags: [server]
      summary: Whether the process is up
      security: []
      responses:
        "200": {$ref: "#/components/responses/Health"}
        default: {$ref: "#/components/responses/Error"}
  /readyz:
    get:
      operationId: readiness
      tags: [server]
      summary: Whether it can take writes
      security: []
      responses:
        "200": {$ref: "#/components/responses/Health"}
        "503": {$ref: "#/components/responses/Health"}
        default: {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      operationId: metrics
      tags: [server]
      summary: Prometheus metrics
      responses:
        "200":
          description: OK
          content:
            text/plain:
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /v1/openapi.json:
    get:
      operationId: describe
      tags: [server]
      summary: This description
      security: [{admin: []}, {reviewer: []}]
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: object}
        default: {$ref: "#/components/responses/Error"}
  /v1/server:
    get:
      operationId: server
      tags: [server]
      summary: Its addresses, options and policy
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Server"}
        default: {$ref: "#/components/responses/Error"}
  /v1/server/attach:
    post:
      operationId: attach
      tags: [server]
      summary: Keep an on-demand server up for as long as this request is open
      responses:
        "200":
          description: OK
          content:
            application/octet-stream:
              schema: {}
        default: {$ref: "#/components/responses/Error"}
  /v1/server/release:
    post:
      operationId: release
      tags: [server]
      summary: Stop an on-demand server, if nothing needs it
      responses:
        "200": {$ref: "#/components/responses/Stopping"}
        default: {$ref: "#/components/responses/Error"}
  /v1/server/stop:
    post:
      operationId: stop
      tags: [server]
      summary: Stop, once the calls in flight have finished
      responses:
        "200": {$ref: "#/components/responses/Stopping"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue:
    get:
      operationId: listQueue
      tags: [queue]
      summary: The open items, oldest first
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/search"
        - $ref: "#/components/parameters/filters"
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Item"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/page:
    get:
      operationId: pageQueue
      tags: [queue]
      summary: A page of the open items, oldest first, with their count
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/search"
        - $ref: "#/components/parameters/filters"
        - $ref: "#/components/parameters/offset"
        - $ref: "#/components/parameters/limit"
        - {name: around, in: query, schema: {type: string}, description: Give the page that has this item}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Page"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/history:
    get:
      operationId: listHistory
      tags: [queue]
      summary: What was decided, the latest first
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/search"
        - $ref: "#/components/parameters/filters"
        - $ref: "#/components/parameters/since"
        - $ref: "#/components/parameters/limit"
        - {name: after, in: query, schema: {type: string}, description: The `next` of the page before}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/HistoryPage"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/history/{id}:
    get:
      operationId: showPastItem
      tags: [queue]
      summary: An item's decisions, and what came of them
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/id"
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Item"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/deny:
    post:
      operationId: denySeveral
      tags: [queue]
      summary: Deny several held calls with one note
      security: [{admin: []}, {reviewer: []}, {session: []}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/DenialOrder"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Denials"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/{id}:
    get:
      operationId: showItem
      tags: [queue]
      summary: One call in full, with the state now and what it would change
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/id"
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Sheet"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/{id}/approve:
    post:
      operationId: approve
      tags: [queue]
      summary: Approve a held call, and wait for its outcome
      description: It stays `held` if it needs another approval, or is held for a new reason.
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/id"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Approval"}}}
      responses:
        "200": {$ref: "#/components/responses/Item"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/{id}/deny:
    post:
      operationId: deny
      tags: [queue]
      summary: Deny a held call
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/id"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Decision"}}}
      responses:
        "200": {$ref: "#/components/responses/Item"}
        default: {$ref: "#/components/responses/Error"}
  /v1/queue/{id}/resolve:
    post:
      operationId: resolve
      tags: [queue]
      summary: Settle an unknown call
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/id"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Resolution"}}}
      responses:
        "200": {$ref: "#/components/responses/Item"}
        default: {$ref: "#/components/responses/Error"}
  /v1/waivers:
    get:
      operationId: listWaivers
      tags: [waivers]
      summary: Those that are in force or wait for an approval
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - {name: all, in: query, schema: {type: string}, description: "Also those that have ended. Off if it is 0, false, no or off"}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Waiver"}}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: createWaiver
      tags: [waivers]
      summary: Approve the holds within a scope in advance
      security: [{admin: []}, {reviewer: []}, {session: []}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/WaiverOrder"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Waiver"}
        default: {$ref: "#/components/responses/Error"}
  /v1/waivers/{id}/approve:
    post:
      operationId: approveWaiver
      tags: [waivers]
      summary: Add the authority of the reviewer whose token this is
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/id"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Signer"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Waiver"}
        default: {$ref: "#/components/responses/Error"}
  /v1/waivers/{id}/revoke:
    post:
      operationId: revokeWaiver
      tags: [waivers]
      summary: End a waiver
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/id"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Signer"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Waiver"}
        default: {$ref: "#/components/responses/Error"}
  /v1/runs:
    get:
      operationId: listRuns
      tags: [runs]
      summary: The most recently active runs, and all that are frozen
      security: [{admin: []}, {session: []}]
      parameters:
        - {name: limit, in: query, schema: {type: integer, default: 50, maximum: 999999}}
        - $ref: "#/components/parameters/offset"
        - {name: search, in: query, schema: {type: string}, description: "A part of its id, agent or a label"}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Run"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/runs/{run}:
    get:
      operationId: showRun
      tags: [runs]
      summary: One run, with the freezes below it; 404 if there is none
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/run"
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Run"}
        default: {$ref: "#/components/responses/Error"}
  /v1/runs/{run}/summary:
    get:
      operationId: summarizeRun
      tags: [runs]
      summary: What became of a run's calls
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/run"
        - $ref: "#/components/parameters/since"
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Summary"}
        default: {$ref: "#/components/responses/Error"}
  /v1/runs/{run}/labels:
    post:
      operationId: labelRun
      tags: [runs]
      summary: Add to a run's labels
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/run"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Labels"}}}
      responses:
        "200": {$ref: "#/components/responses/Nothing"}
        default: {$ref: "#/components/responses/Error"}
  /v1/runs/{run}/freeze:
    post:
      operationId: freeze
      tags: [runs]
      summary: Refuse every further call of a run and its children; `*` is every run
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/run"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Operator"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Frozen"}
        default: {$ref: "#/components/responses/Error"}
  /v1/runs/{run}/resume:
    post:
      operationId: resume
      tags: [runs]
      summary: Lift a freeze
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/run"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Resumption"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Resumed"}
        default: {$ref: "#/components/responses/Error"}
  /v1/runs/{run}/rollback:
    get:
      operationId: planRollback
      tags: [runs]
      summary: What a rollback would do
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/run"
        - {name: to, in: query, schema: {type: string}, description: Keep this call and all before it}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Rollback"}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: rollBack
      tags: [runs]
      summary: Roll a run back, and wait for that
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/run"
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/RollbackOrder"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Rollback"}
        default: {$ref: "#/components/responses/Error"}
  /v1/limits:
    get:
      operationId: listLimits
      tags: [policy]
      summary: Each limit, with a page of its counters, the fullest first
      security: [{admin: []}, {session: []}]
      parameters:
        - {name: search, in: query, schema: {type: string}, description: A part of the counter's key}
        - {name: limit, in: query, schema: {type: integer, default: 100, minimum: 1}}
        - $ref: "#/components/parameters/offset"
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Limit"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/diagrams:
    get:
      operationId: listDiagrams
      tags: [policy]
      summary: The states and arrows of each workflow
      security: [{admin: []}, {session: []}]
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Diagram"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/workflows:
    get:
      operationId: listEntities
      tags: [policy]
      summary: Every entity that has made a step
      security: [{admin: []}, {session: []}]
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Entity"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/workflows/{name}:
    get:
      operationId: showWorkflow
      tags: [policy]
      summary: A workflow's diagram; with `key`, also that entity's fields and history
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/name"
        - {name: key, in: query, schema: {type: string}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Diagram"}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: setEntity
      tags: [policy]
      summary: Put an entity into a state
      security: [{admin: []}, {session: []}]
      parameters:
        - $ref: "#/components/parameters/name"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Move"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Entity"}
        default: {$ref: "#/components/responses/Error"}
  /v1/log:
    get:
      operationId: exportLog
      tags: [log]
      summary: Events as JSON Lines, oldest first
      parameters:
        - {name: run, in: query, schema: {type: string}, description: Only this run's}
        - $ref: "#/components/parameters/since"
        - {name: until, in: query, schema: {type: number}, description: Unix time}
      responses:
        "200":
          description: OK
          content:
            application/jsonl:
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /v1/log/size:
    get:
      operationId: logSize
      tags: [log]
      summary: How many events there are
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: object, required: [events], properties: {events: {type: integer}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/log/verify:
    get:
      operationId: verifyLog
      tags: [log]
      summary: Check the log's signatures and seals; JSON Lines of progress, of which the last is the result
      parameters:
        - {name: head, in: query, schema: {type: string}, description: The head that an earlier check gave}
      responses:
        "200":
          description: OK
          content:
            application/jsonl:
              schema: {type: string}
        default: {$ref: "#/components/responses/Error"}
  /v1/trace/{run_or_id}:
    get:
      operationId: trace
      tags: [log]
      summary: A run's calls, or one call with those that explain it; oldest first
      description: A reviewer's token opens only the trace of an item.
      security: [{admin: []}, {reviewer: []}, {session: []}]
      parameters:
        - {name: run_or_id, in: path, required: true, schema: {type: string}}
        - {name: full, in: query, schema: {type: string}, description: "Also give the events around them. Off if it is 0, false, no or off"}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Trace"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tools:
    get:
      operationId: listTools
      tags: [tools]
      summary: The pinned MCP tools, and those that are new or have changed
      parameters:
        - {name: api, in: query, schema: {type: string}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [tools]
                properties: {tools: {type: array, items: {$ref: "#/components/schemas/Tool"}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/tools/{api}/approve:
    post:
      operationId: approveTools
      tags: [tools]
      summary: Pin one tool, or all, as last listed, and approve the calls held for that alone
      parameters:
        - {name: api, in: path, required: true, schema: {type: string}}
      requestBody:
        content:
          application/json:
            schema:
              type: object
              additionalProperties: false
              properties: {tool: {type: string}, by: {type: string}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema:
                type: object
                required: [approved, released]
                properties:
                  approved: {type: array, items: {$ref: "#/components/schemas/Tool"}}
                  released: {type: array, items: {type: string}}
        default: {$ref: "#/components/responses/Error"}
  /v1/tokens:
    get:
      operationId: listTokens
      tags: [tokens]
      summary: Who has a token
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Grant"}}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: createToken
      tags: [tokens]
      summary: Make a token, which is shown only in this reply
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Holder"}}}
      responses:
        "200": {$ref: "#/components/responses/Grant"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tokens/{id}/renew:
    post:
      operationId: renewToken
      tags: [tokens]
      summary: Set its expiry anew; works until a week after it has expired
      parameters:
        - $ref: "#/components/parameters/id"
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/Renewal"}}}
      responses:
        "200": {$ref: "#/components/responses/Grant"}
        default: {$ref: "#/components/responses/Error"}
  /v1/tokens/{id}/revoke:
    post:
      operationId: revokeToken
      tags: [tokens]
      summary: End a token
      parameters:
        - $ref: "#/components/parameters/id"
      responses:
        "200": {$ref: "#/components/responses/Grant"}
        default: {$ref: "#/components/responses/Error"}
  /v1/console/tickets:
    post:
      operationId: createTicket
      tags: [console]
      summary: A ticket for `/console/#ticket=TICKET`, which works once
      security: [{admin: []}, {reviewer: []}]
      requestBody:
        content: {application/json: {schema: {$ref: "#/components/schemas/Visitor"}}}
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Ticket"}
        default: {$ref: "#/components/responses/Error"}
  /v1/console/login:
    post:
      operationId: logIn
      tags: [console]
      summary: Exchange a ticket for a session
      security: [{ticket: []}]
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {type: object, required: [session], properties: {session: {type: string}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/console/session:
    get:
      operationId: showSession
      tags: [console]
      summary: Who is asking, and whether everything is frozen
      security: [{admin: []}, {reviewer: []}, {session: []}]
      responses:
        "200":
          description: OK
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Session"}
        default: {$ref: "#/components/responses/Error"}
  /v1/console/logout:
    post:
      operationId: logOut
      tags: [console]
      summary: End the session
      security: [{admin: []}, {reviewer: []}, {session: []}]
      responses:
        "200": {$ref: "#/components/responses/Nothing"}
        default: {$ref: "#/components/responses/Error"}

components:
  securitySchemes:
    admin: {type: http, scheme: bearer, description: The admin token}
    reviewer: {type: http, scheme: bearer, description: A reviewer's token}
    ticket: {type: http, scheme: bearer, description: A console ticket}
    session:
      type: http
      scheme: bearer
      description: A console session. It opens no more than the token that it stands for.

  parameters:
    id: {name: id, in: path, required: true, schema: {type: string}}
    run: {name: run, in: path, required: true, schema: {type: string}}
    name: {name: name, in: path, required: true, schema: {type: string}}
    offset: {name: offset, in: query, schema: {type: integer, default: 0, minimum: 0}}
    limit: {name: limit, in: query, schema: {type: integer, default: 50, minimum: 1}}
    search:
      name: search
      in: query
      schema: {type: string}
      description: Whole words in any case, and filters as `FIELD:VALUE`. All must match.
    filters:
      name: filters
      in: query
      style: form
      explode: true
      description: Each is a parameter of its own, may be repeated, and must match exactly.
      schema:
        type: object
        properties:
          kind: {enum: [hold, unknown, deadline]}
          state: {type: string, description: Its state or verdict}
          agent: {type: string}
          run: {type: string, description: With its children}
          api: {type: string}
          action: {type: string, description: With or without its API}
          label: {type: string, examples: [team=billing]}
          arg: {type: string, examples: [metadata.order=7]}
          reviewer: {type: string, description: In the history}
          decision: {enum: [approved, denied, expired, resolved, waived], description: In the history}
    since: {name: since, in: query, schema: {type: number}, description: Unix time}

  responses:
    Error:
      description: >-
        400 for bad input, 401 for an unknown token, 403 for one that does not open the route,
        404, 409 if the thing is in another state, and 503 while the store is down
      content:
        application/json:
          schema: {type: object, required: [error], properties: {error: {type: string}}}
    Health:
      description: "`reason` says why it is not ready"
      content:
        application/json:
          schema:
            type: object
            required: [ok]
            properties: {ok: {type: boolean}, reason: {type: [string, "null"]}}
    Stopping:
      description: Whether the server is stopping
      content:
        application/json:
          schema: {type: object, required: [stopping], properties: {stopping: {type: boolean}}}
    Item:
      description: The call, as it is now
      content: {application/json: {schema: {$ref: "#/components/schemas/Item"}}}
    Grant:
      description: Whose the token is
      content: {application/json: {schema: {$ref: "#/components/schemas/Grant"}}}
    Nothing:
      description: Done
      content: {application/json: {schema: {type: object}}}

  schemas:
    Tool:
      type: object
      required: [api, name, state, pinned, listed]
      properties:
        api: {type: string}
        name: {type: string}
        state: {enum: [pinned, new, changed, hidden]}
        pinned: {type: [object, "null"], description: Its pinned definition.}
        listed: {type: [object, "null"], description: "The one last listed, if that differs."}
    Text: {type: string, maxLength: 2000}
    Names: {type: array, items: {type: string}}
    Labels: {type: object, additionalProperties: {$ref: "#/components/schemas/Text"}}
    Decision:
      type: object
      properties:
        reviewer: {type: string, description: For the record; a reviewer's token overrides it}
        note: {$ref: "#/components/schemas/Text"}
    Approval:
      allOf: [{$ref: "#/components/schemas/Decision"}]
      properties:
        revision: {type: string, description: The item's as it was shown; 409 if it has another}
    Resolution:
      allOf: [{$ref: "#/components/schemas/Decision"}]
      required: [outcome]
      properties: {outcome: {enum: [applied, failed]}}
    Operator:
      type: object
      properties:
        by: {$ref: "#/components/schemas/Text"}
        note: {$ref: "#/components/schemas/Text"}
    RollbackOrder:
      allOf: [{$ref: "#/components/schemas/Operator"}]
      properties: {to: {type: string, description: Keep this call and all before it}}
    Move:
      allOf: [{$ref: "#/components/schemas/Operator"}]
      required: [state]
      oneOf: [{required: [key]}, {required: [item]}]
      properties:
        key: {type: string}
        item: {type: string, description: A deadline's id in the queue}
        state: {type: string}
    Resumption:
      allOf: [{$ref: "#/components/schemas/Operator"}]
      properties: {children: {type: boolean, description: Also lift the freezes of the runs below it}}
    DenialOrder:
      allOf: [{$ref: "#/components/schemas/Decision"}]
      required: [ids]
      properties: {ids: {type: array, items: {type: string}, maxItems: 200}}
    Signer:
      type: object
      properties: {reviewer: {type: string, description: For the record; a reviewer's token overrides it}}
    WaiverOrder:
      allOf: [{$ref: "#/components/schemas/Decision"}]
      required: [action, for, note]
      properties:
        action: {type: string, examples: [stripe.refund]}
        agent: {type: [string, "null"]}
        run: {type: [string, "null"], description: With its children}
        when: {type: [string, "null"], description: A condition as in a rule}
        for: {type: string, examples: [2h]}
        uses: {type: [integer, "null"], minimum: 1}
    Holder:
      type: object
      oneOf: [{required: [agent]}, {required: [reviewer]}]
      properties:
        agent: {type: string}
        reviewer: {type: string}
        expires_in: {type: [number, "null"], exclusiveMinimum: 0, description: Seconds}
    Renewal:
      type: object
      required: [expires_in]
      properties: {expires_in: {type: number, exclusiveMinimum: 0, description: Seconds from now}}
    Visitor:
      type: object
      properties: {name: {type: string, description: For the record; a reviewer's token overrides it}}

    Server:
      type: object
      required: [version, proxy, gateway, admin, policy, now, stopping]
      properties:
        version: {type: string}
        proxy: {type: string}
        gateway: {type: string}
        admin: {type: string}
        store: {type: string}
        ca: {type: string, description: The interceptor's certificate as PEM}
        policy: {type: string, description: The hash of the policy in force}
        reload_error: {type: [string, "null"]}
        apis: {type: object, additionalProperties: {$ref: "#/components/schemas/Names"}}
        warnings: {$ref: "#/components/schemas/Names"}
        now: {type: number}
        stopping: {type: boolean}
    Item:
      type: object
      description: A deadline has only the required fields, and `states`.
      required: [id, kind, state, action, agent, run, reason, args, created_at, labels]
      properties:
        id: {type: string}
        kind: {enum: [hold, unknown, deadline]}
        state: {type: string, examples: [held, approved, unknown, applied, denied, overdue]}
        api: {type: string}
        action: {type: [string, "null"]}
        operation: {type: [string, "null"]}
        method: {type: string}
        url: {type: string}
        agent: {type: [string, "null"]}
        run: {type: [string, "null"]}
        reason: {type: string}
        args: {type: object}
        exact_args: {type: [object, "null"], description: "If a float has rounded one of `args`: with such numbers as text"}
        labels: {$ref: "#/components/schemas/Labels"}
        subject: {type: string, description: Its path and the arguments that seem to name things}
        amount: {type: string, description: The arguments that seem to be amounts}
        states: {$ref: "#/components/schemas/Names"}
        why: {type: string, description: Why it came into the queue; not in lists of open items}
        upstream_error: {type: [string, "null"], description: The start of an error reply}
        decisions:
          type: array
          description: The oldest first; not in lists of open items
          items:
            required: [kind, by, note, at]
            properties:
              kind: {enum: [approved, denied, expired, resolved, waived]}
              by: {type: string}
              note: {type: string}
              at: {type: number}
              waiver: {type: string}
        release: {enum: [send, retry]}
        created_at: {type: number}
        expires_at: {type: [number, "null"]}
        sent_at: {type: [number, "null"]}
        status: {type: [integer, "null"], description: The upstream's}
        verdict: {type: [string, "null"], description: If it was refused or is unverified}
        evidence: {type: [string, "null"], description: What a read-back found}
        behind: {type: [string, "null"], description: The unknown call that it waits for}
        revision: {type: string}
        held_again: {type: boolean}
        reviewers: {type: array, items: {$ref: "#/components/schemas/Names"}}
        approvers: {$ref: "#/components/schemas/Names"}
        needs: {type: [string, "null"], description: Whose approvals are missing}
        reviewer: {type: [string, "null"]}
        note: {type: [string, "null"]}
    Page:
      type: object
      required: [items, offset, total, open]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Item"}}
        offset: {type: integer}
        total: {type: integer, description: That match}
        open: {type: integer, description: In the whole queue}
    HistoryPage:
      type: object
      required: [items, next]
      properties:
        items: {type: array, items: {$ref: "#/components/schemas/Item"}}
        next: {type: [string, "null"], description: "Null at the end. A short page may have one"}
    Denials:
      type: object
      required: [denied, refused]
      properties:
        denied: {type: array, items: {$ref: "#/components/schemas/Item"}}
        refused: {type: array, items: {required: [id, error], additionalProperties: {type: string}}}
    Waiver:
      type: object
      required: [id, action, author, approvers, note, created_at, expires_at, uses, used, state, needs]
      properties:
        id: {type: string}
        action: {type: string}
        agent: {type: [string, "null"]}
        run: {type: [string, "null"]}
        when: {type: [string, "null"]}
        author: {type: string}
        approvers: {$ref: "#/components/schemas/Names"}
        note: {type: string}
        created_at: {type: number}
        expires_at: {type: number}
        revoked_by: {type: [string, "null"]}
        uses: {type: [integer, "null"]}
        used: {type: integer}
        state: {enum: [active, pending, expired, used up, revoked]}
        needs: {type: array, items: {type: string}, description: Whose approvals some holds still need}
    Sheet:
      allOf: [{$ref: "#/components/schemas/Item"}]
      properties:
        headers: {type: array, items: {$ref: "#/components/schemas/Names"}}
        notable_headers:
          type: array
          items: {$ref: "#/components/schemas/Names"}
          description: Without those that every client sends
        body: {}
        frozen: {$ref: "#/components/schemas/Freeze"}
        cannot_approve: {type: string, description: Why whoever asks may not approve it now}
        link: {type: object, description: "Under --conversations, how it was tied to a proposal"}
        cause: {type: object, description: "The agent's words: `user`, `said` and `proposal`"}
        origins:
          type: array
          items: {type: object}
          description: "What `came_from` found: each `value`, its `sources`, whether it `came` from one, and where it was `seen`"
        rounded: {type: array, items: {type: string}, description: Arguments that the rules saw rounded}
        plan_error: {type: string, description: The policy has changed and would refuse it}
        irreversible: {type: [string, "null"]}
        state_error: {type: string, description: Why the state could not be read}
        recent: {type: array, items: {type: object}, description: The run's calls before this one}
        resources:
          type: array
          items:
            type: object
            required: [resource, state, key_fields, changes, deletes, sets]
            properties:
              resource: {type: string}
              state: {}
              key_fields: {type: object}
              changes: {type: array, items: {type: string}, description: Since it was held}
              deletes: {type: boolean}
              sets:
                type: array
                items: {required: [field, to], properties: {field: {type: string}, from: {}, to: {}}}
        steps:
          type: array
          items:
            type: object
            required: [workflow, key, from, to]
            additionalProperties: {type: string}
        limits:
          type: array
          items:
            type: object
            properties:
              limit: {type: string}
              per: {type: string}
              max: {type: number}
              used: {type: number}
              adds: {type: [number, "null"]}
    Freeze:
      type: [object, "null"]
      required: [run, by, why, at]
      properties: {run: {type: string}, by: {type: string}, why: {type: string}, at: {type: number}}
    Run:
      type: object
      required: [id, agent, last_at, calls, writes, model, labels, frozen]
      properties:
        id: {type: string}
        agent: {type: [string, "null"]}
        last_at: {type: [number, "null"]}
        calls: {type: integer}
        writes: {type: integer}
        model: {type: [string, "null"]}
        labels: {$ref: "#/components/schemas/Labels"}
        frozen: {$ref: "#/components/schemas/Freeze"}
        own_freeze: {$ref: "#/components/schemas/Freeze"}
        frozen_below: {type: array, items: {$ref: "#/components/schemas/Freeze"}}
    Summary:
      type: object
      required: [read, sent, replayed, refused, shadowed, waiting]
      properties:
        read: {type: integer}
        sent: {type: integer, description: Without the calls of a rollback}
        replayed: {type: integer}
        refused: {type: integer}
        advice: {type: string, description: That the run seems to hold many customers' work}
        shadowed: {type: integer, description: Calls that only shadow mode let through}
        waiting: {$ref: "#/components/schemas/Names"}
    Frozen:
      type: object
      required: [frozen, known]
      properties:
        frozen: {type: string}
        known: {type: boolean, description: Whether the run has made a call}
    Resumed:
      type: object
      required: [resumed, still_frozen]
      additionalProperties: {$ref: "#/components/schemas/Names"}
    Rollback:
      type: object
      required: [run, complete, cancelled, calls]
      properties:
        run: {type: string}
        complete: {type: boolean}
        cancelled: {$ref: "#/components/schemas/Names"}
        calls:
          type: array
          description: The newest first
          items:
            type: object
            required: [id, action, method, url, run, status, reason, requests]
            properties:
              id: {type: string}
              action: {type: [string, "null"]}
              method: {type: string}
              url: {type: string}
              run: {type: string}
              status: {enum: [undo, undone, irreversible, unknown, changed, too late, failed]}
              reason: {type: string}
              requests: {$ref: "#/components/schemas/Names"}
              args: {type: object}
    Limit:
      type: object
      required: [limit, max, window, then, sum, per, counters]
      properties:
        limit: {type: string}
        max: {type: number}
        window: {type: [number, "null"]}
        then: {type: string}
        sum: {type: [string, "null"]}
        per: {$ref: "#/components/schemas/Names"}
        total: {type: integer, description: Of the counters on all pages}
        complete: {type: boolean, description: False while the log is still being read for counters}
        counters:
          type: array
          items: {required: [per, used], properties: {per: {type: string}, used: {type: number}}}
    Diagram:
      type: object
      required: [workflow, initial, states, arrows]
      properties:
        workflow: {type: string}
        initial: {type: string}
        states: {$ref: "#/components/schemas/Names"}
        arrows:
          type: array
          description: Each is a source, a target and a label
          items: {$ref: "#/components/schemas/Names"}
    Entity:
      type: object
      required: [workflow, key, state, entered_at, flow, overdue, in_policy, due_at]
      properties:
        workflow: {type: string}
        key: {type: string}
        state: {type: string}
        entered_at: {type: [number, "null"]}
        due_at: {type: [number, "null"]}
        flow: {type: object}
        overdue: {type: boolean}
        in_policy: {type: boolean}
        history: {type: array, items: {type: object}}
    Trace:
      oneOf:
        - {$ref: "#/components/schemas/Calls"}
        - type: object
          description: With `full`
          required: [calls, events]
          properties:
            calls: {$ref: "#/components/schemas/Calls"}
            events: {type: array, items: {type: object}}
    Calls:
      type: array
      items:
        type: object
        required: [id, at, run, agent, action, verdict, outcome, policy, caused_by, steps]
        properties:
          id: {type: string}
          at: {type: number}
          run: {type: string}
          agent: {type: string}
          action: {type: [string, "null"]}
          args: {type: object}
          verdict: {type: [string, "null"]}
          outcome: {enum: [sending, applied, failed, unknown, undone, null]}
          reason: {type: [string, "null"]}
          policy: {type: [string, "null"]}
          caused_by: {$ref: "#/components/schemas/Names"}
          link: {type: object, description: "Under --conversations, how it was tied to a proposal"}
          cause: {type: object, description: "The agent's words: `user`, `said` and `proposal`"}
          repeated_by: {enum: [retry, model], description: Who made it again}
          repeats: {type: [string, "null"]}
          undoes: {type: [string, "null"]}
          shadow: {type: [object, "null"], description: What shadow mode overruled}
          steps: {type: array, items: {type: object}, description: Its events}
    Grant:
      type: object
      required: [id, kind, name, created_at, expires_at]
      properties:
        id: {type: string}
        kind: {enum: [agent, reviewer]}
        name: {type: string}
        created_at: {type: number}
        expires_at: {type: [number, "null"]}
        token: {type: string, description: Only when it is made}
    Ticket:
      type: object
      required: [ticket, expires_in]
      properties: {ticket: {type: string}, expires_in: {type: number}}
    Session:
      type: object
      required: [name, role, now, frozen]
      properties:
        name: {type: string}
        role: {enum: [admin, reviewer]}
        stamp: {type: string, description: Changes with the policy and with any freeze}
        now: {type: number}
        frozen: {$ref: "#/components/schemas/Freeze"}
