# AWS. Copy it with `checkvalve init --pack aws`, and look for the lines marked "Tune".
# Operations are SERVICE:Operation, with the service as a signature names it (CloudWatch is
# `monitoring`). REST services other than S3 go by their method: `lambda:GET`, `lambda:DELETE`.
# Checkvalve knows which of their POSTs only read, such as Batch's DescribeJobs, and those pass.
version: 1
api: aws
# A signature covers the host and the path, so agents must use the proxy port, not the gateway.
# Tune: load balancers and EKS clusters have such hosts too, and Checkvalve cannot pass on a client
# certificate. If your agent needs one, list the services: `https://ec2.*.amazonaws.com`.
upstream:
  - https://*.amazonaws.com
  - https://*.api.aws
  - https://*.amazonaws.com.cn
  - https://*.api.amazonwebservices.com.cn
  - https://*.amazonaws.eu
  - https://*.api.amazonwebservices.eu
  # The isolated regions.
  - https://*.c2s.ic.gov
  - https://*.api.aws.ic.gov
  - https://*.sc2s.sgov.gov
  - https://*.api.aws.scloud
  - https://*.cloud.adc-e.uk
  - https://*.api.cloud-aws.adc-e.uk
  - https://*.csp.hci.ic.gov
  - https://*.api.aws.hci.ic.gov
dialect: aws

# A signature expires within minutes, so an approval lets the agent's next equal call through.
holds: {release: retry}

constants:
  most_instances: &most_instances 2 # Tune: what one run launches in an hour with no person involved

# Beside the usual passwords, tokens and keys.
redact:
  - SecretString
  - SecretBinary
  - Plaintext
  - KeyMaterial
  - UserData
  - Value # of SSM and CloudFormation parameters, but also of tags
  - ParameterValue
  - Environment
  - SAMLAssertion
  - AuthParameters
  - ChallengeResponses

# Tune: every write that is not named below waits for a person, Lambda invocations and email
# included. Add those that your agent may make alone, such as `start: {match: aws ec2:StartInstances}`.
unmatched: {read: allow, write: hold}

# The first action that matches counts, so exceptions come before the wildcards.
actions:
  # Named as reads, but they make a login for someone else, or a user in a database.
  make_login:
    match:
      - aws sts:GetFederationToken
      - aws cognito-identity:GetOpenIdTokenForDeveloperIdentity
      - aws lightsail:GetInstanceAccessDetails
    rules:
      - hold: true
        reason: This makes a login that others can use, which needs a person.
    dedupe: false
    irreversible: &unsigned Checkvalve cannot sign a request, so it can take nothing back in AWS.

  make_database_user:
    match: aws redshift:GetClusterCredentials
    when: args.?AutoCreate.orValue('false') != 'false' || args.exists(name, name.startsWith('DbGroups'))
    rules:
      - hold: true
        reason: This makes a database user, or puts one in a group, which needs a person.
    dedupe: false
    irreversible: *unsigned

  confirm_destination:
    match: aws iot:GET
    when: call.path.lowerAscii().startsWith('/confirmdestination/')
    effect: write
    rules:
      - hold: true
        reason: This lets rules send data to another address, which needs a person.
    irreversible: *unsigned

  # Tune: to keep a secret from the agent, put an action with a `block` rule before this one, such
  # as for `aws secretsmanager:*GetSecretValue`.
  read:
    match:
      - aws *:Describe*
      - aws *:Get*
      - aws *:List*
      - aws *:Head*
      - aws *:Search*
      - aws *:Lookup*
      - aws *:BatchGet*
      - aws *:BatchDescribe*
      - aws *:BatchList*
      - aws *:AdminGet*
      - aws *:AdminList*
      - aws *:Query*
      - aws *:Retrieve*
      - aws athena:ExportNotebook
      - aws identitystore:IsMemberInGroups
      - aws ssm:ValidateCloudConnector
      - aws verifiedpermissions:*IsAuthorized*
      - aws logs:StopQuery
      - aws dynamodb:Scan
      - aws dynamodb:TransactGetItems
      - aws cloudformation:ValidateTemplate
      - aws ecr:BatchCheckLayerAvailability
      - aws iam:Simulate*
      - aws logs:FilterLogEvents
      - aws logs:StartQuery
      - aws s3:SelectObjectContent
    effect: read

  select_items:
    match: aws dynamodb:ExecuteStatement
    when: args.?Statement.orValue('').matches(r'(?i)^\s*SELECT\s')
    effect: read

  # These change nothing that lasts, and each needs an answer of its own.
  fresh_answer:
    match:
      - aws sts:AssumeRole
      - aws sts:AssumeRoleWith*
      - aws kms:Decrypt
      - aws kms:Encrypt
      - aws kms:GenerateDataKey*
      - aws kms:Verify
      - aws sqs:ReceiveMessage
    effect: read

  renew_login:
    match: aws oidc:POST
    when: call.path == '/token'
    effect: read

  ask_model:
    match: [aws bedrock:POST, aws bedrock-mantle:POST, aws aws-external-anthropic:POST]
    when: >-
      call.path.matches('^/model/.+/(converse|converse-stream|invoke|invoke-with-response-stream)$')
      || call.path.matches('^(/openai|/anthropic)?/v1/(chat/completions|responses|messages)$')
    effect: read
    loops: false

  score_text:
    match: [aws bedrock:POST, aws bedrock-mantle:POST, aws aws-external-anthropic:POST]
    when: >-
      call.path.matches('^/(rerank|guardrail/.+/version/[^/]+/apply|(anthropic/)?v1/messages/count_tokens)$')
    effect: read

  lock_on_write:
    match: &storing
      - aws s3:CreateBucket
      - aws s3:PutObject
      - aws s3:CopyObject
      - aws s3:CreateMultipartUpload
    when: has(args.locks) || has(args.customerEncryption)
    rules:
      - hold: true
        reason: >-
          Locking ${args.bucket}/${args.key}, or encrypting it with a key that AWS does not keep,
          cannot be taken back, so it needs a person.
    idempotent: true
    irreversible: *unsigned

  share_on_write:
    match: *storing
    when: >-
      has(args.grants) || !(args.?acl.orValue('private') in ['private', 'bucket-owner-full-control'])
      || has(args.redirect) || args.?ownership.orValue('BucketOwnerEnforced') != 'BucketOwnerEnforced'
    rules:
      - hold: true
        reason: Giving others access to ${args.bucket}/${args.key} needs a person.
    idempotent: true
    irreversible: *unsigned

  # Tune: these overwrite an object of the same name, for good unless the bucket keeps versions.
  # Add a rule such as `hold: args.bucket.startsWith('prod-')`.
  store_object:
    match:
      - aws s3:CreateBucket
      - aws s3:PutObject
      - aws s3:CopyObject
      - aws s3:CompleteMultipartUpload
    idempotent: true
    irreversible: *unsigned

  write_items:
    match: [aws dynamodb:BatchWriteItem, aws dynamodb:TransactWriteItems]
    vars:
      tables: args.?RequestItems.orValue({})
    rules:
      - hold: >-
          vars.tables.exists(t, vars.tables[t].exists(r, has(r.DeleteRequest)))
          || args.?TransactItems.orValue([]).exists(i, has(i.Delete))
        reason: Deleting items needs a person.
    dedupe: false
    irreversible: *unsigned

  # Repeated on purpose, and a second one does no harm, so a retry after a lost reply is sent too.
  harmless_repeat:
    match:
      - aws dynamodb:PutItem
      - aws logs:CreateLogStream
      - aws logs:PutLogEvents
      - aws monitoring:PutMetricData
      - aws s3:CreateMultipartUpload
      - aws s3:UploadPart*
      - aws s3:AbortMultipartUpload
      - aws sqs:ChangeMessageVisibility*
      - aws sqs:DeleteMessage*
    dedupe: false
    idempotent: true
    irreversible: *unsigned

  # Repeated on purpose, and each one counts. After a lost reply, a person looks.
  # Tune: if equal messages are always a mistake, move sqs:SendMessage* to `publish`.
  counted_repeat:
    match:
      - aws dynamodb:UpdateItem
      - aws firehose:PutRecord*
      - aws kinesis:PutRecord*
      - aws sqs:SendMessage*
    dedupe: false
    irreversible: *unsigned

  # Tune: an equal message within ten minutes is taken for a retry, and is not sent.
  publish:
    match: aws sns:Publish
    rules:
      - hold: has(args.PhoneNumber)
        reason: A text message to a phone number needs a person, as email does.
    dedupe: {window: 10m}
    irreversible: The subscribers have the message.

  launch_instances:
    match: aws ec2:RunInstances
    schema:
      type: object
      required: [MaxCount]
      properties:
        MaxCount: {type: integer, minimum: 1}
    rules:
      - hold: args.MaxCount > constants.most_instances
        reason: Launching ${args.MaxCount} instances needs a person.
      - hold: "!args.?InstanceType.orValue('').matches('^t[0-9][a-z]?[.]')" # Tune
        reason: Any instance type but the small T family needs a person.
      # Tune: a template can name a role, and other things that these rules do not see.
      - hold: args.exists(name, name.matches('^(IamInstanceProfile|LaunchTemplate|Operator)'))
        reason: An instance with a role, a template or another operator needs a person.
    # Tune: an equal launch within ten minutes gets the first one's reply, although the SDK gives it
    # a new ClientToken. To launch twice, set a ClientToken that is no UUID, or another tag.
    dedupe: {window: 10m}
    irreversible: *unsigned

  create:
    match:
      - aws dynamodb:CreateTable
      - aws ec2:CreateSnapshot
      - aws logs:CreateLogGroup
      - aws secretsmanager:CreateSecret
      - aws sns:CreateTopic
    rules:
      - hold: >-
          has(args.ResourcePolicy) || has(args.DataProtectionPolicy) || args.exists(name,
          name.startsWith('Attributes.') && name.endsWith('.key') && args[name].lowerAscii() == 'policy')
        reason: This also says who has access, which needs a person.
      - hold: >-
          has(args.AddReplicaRegions) || has(args.ForceOverwriteReplicaSecret)
          || has(args.CrossAccountPrimaryARN) || has(args.GlobalTableSourceArn)
        reason: This copies data between regions or accounts, which needs a person.
    irreversible: *unsigned

  # The rest would be held as unmatched. They are named so that the reviewer is told why, and so
  # that they stay held if you allow unmatched writes.
  destroy:
    match:
      - aws *:*Delete*
      - aws *:Terminate*
      - aws *:Purge*
      - aws *:Deregister*
      - aws *:Deprovision*
      - aws *:Release*
      - aws kms:ScheduleKeyDeletion
      - aws organizations:CloseAccount
      - aws organizations:LeaveOrganization
      - aws s3:PutBucketLifecycleConfiguration
    rules:
      - hold: true # Tune: put an action before this one for what the agent may delete
        reason: This deletes or gives up something in AWS, which needs a person.
    irreversible: AWS may not be able to restore it.

  interrupt:
    match:
      - aws *:Stop*
      - aws *:Reboot*
      - aws *:Failover*
      - aws *:Disable*
      - aws *:Detach*
      - aws *:Disassociate*
      - aws *:Remove*
      - aws *:Revoke*
      - aws s3:PutBucketVersioning
    rules:
      - hold: true
        reason: This can turn off something that is in use, which needs a person.
    irreversible: *unsigned

  change_access:
    match:
      - aws iam:*
      - aws organizations:*
      - aws *:Put*Policy
      - aws *:Put*Acl
      - aws *:*Permission
      - aws ec2:AuthorizeSecurityGroup*
      - aws kms:CreateGrant
      - aws s3:PutPublicAccessBlock
    rules:
      - hold: true
        reason: This changes who has access, which needs a person.
    irreversible: *unsigned

# Tune: the most that one agent does with no person involved. These count calls and instances, not
# bytes or dollars. An agent's name is its own claim, unless you serve with --require-auth.
limits:
  # So that a large launch cannot be split into small ones.
  launch_size:
    actions: [launch_instances]
    sum: args.MaxCount
    max: *most_instances
    per: run.root
    window: 1h
    then: hold
  # What Bedrock reports: in headers, in `usage`, or in the last chunk of a stream. Past it, calls
  # to a model are blocked.
  tokens:
    actions: [ask_model]
    sum: >-
      type(response.body) != map ? 0 : math.greatest(
      sum(response.headers.filter(h, h.matches('^x-amzn-bedrock-.*-token-count$')).map(h, int(response.headers[h]))),
      [has(response.body.bytes) ? json.decode(base64.decode(response.body.bytes)) : response.body]
      .map(b, b[?'amazon-bedrock-invocationMetrics'].orValue(
      [b.?response.orValue(null), b.?message.orValue(null), b]
      .filter(part, type(part) == map && type(part.?usage.orValue(null)) == map).map(part, part.usage)
      [?0].orValue({})))
      .map(u, u.?totalTokens.orValue(u.?total_tokens.orValue(
      sum(u.filter(n, n.matches('(TokenCount|_tokens)$') && u[n] != null).map(n, u[n])))))[0])
    max: 50000000 # Tune
    per: run.root
    window: 24h
  daily_instances:
    {actions: [launch_instances], sum: args.MaxCount, max: 20, per: call.agent, window: 24h, then: hold}
  daily_creations: {actions: [create], max: 100, per: call.agent, window: 24h, then: hold}
  hourly_publications: {actions: [publish], max: 500, per: call.agent, window: 1h, then: hold}
  # Also counts the actions that you add, and each part of an upload.
  hourly_writes: {max: 20000, per: call.agent, window: 1h, then: hold}
