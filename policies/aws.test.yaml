# Run these with `checkvalve test`. When you tune the policy, change them too.
tests:
  reads pass, although they are sent as POST:
    - {call: aws ec2:DescribeInstances, action: read}
    - {call: aws dynamodb:Query, args: {TableName: orders}, action: read}
    - {call: aws sts:AssumeRole, action: fresh_answer, times: 2}
    - {call: GET https://logs.s3.amazonaws.com/a.txt, action: read}

  a launch is sent once, although its ClientToken is new:
    - call: aws ec2:RunInstances
      args: {MaxCount: 1, InstanceType: t3.micro, ClientToken: 11111111-1111-1111-1111-111111111111}
    - call: aws ec2:RunInstances
      args: {MaxCount: 1, InstanceType: t3.micro, ClientToken: 22222222-2222-2222-2222-222222222222}
      expect: replayed
    - sent: {aws ec2:RunInstances: 1}

  many or large instances wait for a person:
    - {call: aws ec2:RunInstances, args: {MaxCount: 3, InstanceType: t3.micro}, expect: held, reason: 3 instances}
    - {call: aws ec2:RunInstances, args: {MaxCount: 1, InstanceType: p5.48xlarge}, expect: held, reason: T family}

  an approval lets the agent's next equal call through:
    - {call: aws ec2:TerminateInstances, args: {InstanceId.1: i-1}, expect: held, action: destroy}
    - approve: last
    - sent: {aws ec2:TerminateInstances: 0}
    - again: allowed
    - sent: {aws ec2:TerminateInstances: 1}

  an object is stored, but shared or deleted only by a person:
    - {call: PUT https://logs.s3.amazonaws.com/a.txt, text: hello, action: store_object}
    - call: PUT https://logs.s3.amazonaws.com/b.txt
      headers: {X-Amz-Acl: public-read}
      expect: held
      action: share_on_write
    - {call: DELETE https://logs.s3.amazonaws.com/a.txt, expect: held, action: destroy}
    - sent: {aws s3:PutObject: 1, aws s3:DeleteObject: 0}

  a batch that deletes items waits for a person:
    - {call: aws dynamodb:BatchWriteItem, args: {RequestItems: {orders: [{PutRequest: {}}]}}}
    - {call: aws dynamodb:BatchWriteItem, args: {RequestItems: {orders: [{DeleteRequest: {}}]}}, expect: held}

  after a lost reply, only a harmless write is sent again:
    - {call: aws dynamodb:PutItem, reply: lost, expect: unknown}
    - again: allowed
    - {call: aws sqs:SendMessage, reply: lost, expect: unknown}
    - again: unknown
    - sent: {aws dynamodb:PutItem: 2, aws sqs:SendMessage: 1}

  stopping, access and unnamed writes wait for a person:
    - {call: aws rds:StopDBInstance, expect: held, action: interrupt}
    - {call: aws iam:AttachUserPolicy, expect: held, action: change_access}
    - {call: aws ses:SendEmail, expect: held, fired: unmatched}

  an agent's writes are bounded:
    - used: {daily_instances: 19, daily_creations: 100, hourly_publications: 500, hourly_writes: 19999}
    - {call: aws ec2:RunInstances, args: {MaxCount: 2, InstanceType: t3.micro}, expect: held, fired: daily_instances}
    - {call: aws sns:CreateTopic, expect: held, fired: daily_creations}
    - {call: aws sns:Publish, expect: held, fired: hourly_publications}
    - call: aws dynamodb:PutItem
    - {again: held, fired: hourly_writes}

  a launch cannot be split, or bring a role:
    - {call: aws ec2:RunInstances, args: {MaxCount: 1, InstanceType: t3.micro, IamInstanceProfile.Name: a}, expect: held}
    - {call: aws ec2:RunInstances, args: {MaxCount: 2, InstanceType: t3.micro}}
    - {call: aws ec2:RunInstances, args: {MaxCount: 1, InstanceType: t3.nano}, expect: held, fired: launch_size}

  a parameter that gives access or cannot be taken back waits for a person:
    - {call: aws dynamodb:CreateTable, args: {ResourcePolicy: "{}"}, expect: held}
    - {call: aws sns:CreateTopic, args: {Attributes.entry.1.key: Policy}, expect: held}
    - {call: aws secretsmanager:CreateSecret, args: {ForceOverwriteReplicaSecret: true}, expect: held}
    - {call: aws sns:Publish, args: {PhoneNumber: "+15555550100"}, expect: held}
    - {call: "PUT https://logs.s3.amazonaws.com/a.txt?x-amz-object-lock-mode=COMPLIANCE", expect: held, action: lock_on_write}

  so does a read that makes a login:
    - {call: aws sts:GetFederationToken, expect: held}
    - {call: aws redshift:GetClusterCredentials, args: {DbUser: a}}
    - {call: aws redshift:GetClusterCredentials, args: {DbUser: a, AutoCreate: "true"}, expect: held}
    - {call: GET https://iot.us-east-1.amazonaws.com/confirmdestination/x, expect: held}

  a REST service's POST passes only if it reads:
    - {call: POST https://batch.us-east-1.amazonaws.com/v1/describejobs, json: {jobs: [a]}, times: 2}
    - {call: POST https://batch.us-east-1.amazonaws.com/v1/submitjob, json: {}, expect: held}
    - {call: POST https://batch.us-east-1.amazonaws.com/v1/describejobs/../submitjob, json: {}, expect: held}
    - sent: {aws batch:POST: 2}

  Bedrock's tokens are counted, however they are reported:
    - used: {tokens: 49999990}
    - call: POST https://bedrock-runtime.us-east-1.amazonaws.com/model/m/converse
      reply: {usage: {inputTokens: 1, totalTokens: 4}}
    - call: POST https://bedrock-runtime.us-east-1.amazonaws.com/model/m/invoke
      reply: {$headers: {X-Amzn-Bedrock-Input-Token-Count: 2, X-Amzn-Bedrock-Output-Token-Count: 1}}
    - {again: allowed, reply: {usage: {input_tokens: 1, cache_creation_input_tokens: 2}}}
    - {again: blocked, fired: tokens, reason: 50000000 is used}
