# Each parameter of each write that a pack can send with no person involved. The sorting is
# model-labelled, from the SDKs' descriptions. A parameter that a newer SDK brings fails the sweep
# until it has been put here.
#
# harmless: it grants no access, moves no money elsewhere, and makes nothing more final.
# accepted: it could, and passes for the reason given.
# held: `call` is sent, and is held once one entry of `with` is merged into it, or one of `flags`
#   is set to true. That covers the parameter for each operation that the same action takes.

stripe:
  harmless: >-
    amount amount_details amount_to_capture charge currency customer customer_details expand final_capture hooks
    line_items metadata payment_details payment_intent reason receipt_email ship_from_details shipping_cost
    statement_descriptor statement_descriptor_suffix tax_date transfer_group
  upstream:
    GET /v1/refunds: {data: []}
    GET /v1/charges/paid: {id: paid, amount: 900, amount_refunded: 0, captured: true}
    GET /v1/charges/open: {id: open, amount: 900, amount_refunded: 0, captured: false}
    GET /v1/payment_intents/open: {amount: 900, status: requires_capture}
  held:
    - call: {call: POST /v1/refunds, form: {charge: paid}}
      with:
        instructions_email: {form: {instructions_email: a@example.test}}
        origin: {form: {origin: customer_balance}}
        refund_application_fee: {form: {refund_application_fee: true}}
        reverse_transfer: {form: {reverse_transfer: true}}
    - call: {call: POST /v1/charges/open/capture, form: {}}
      with: &fees
        application_fee: {form: {application_fee: 1}}
        application_fee_amount: {form: {application_fee_amount: 1}}
        transfer_data: {form: {transfer_data: {amount: 1}}}
    - call: {call: POST /v1/payment_intents/open/capture, form: {}}
      with: *fees

github:
  harmless: >-
    actorIds actorLogins assignableId assignee assigneeIds assignees author authorEmail base baseRefName base_tree
    body botIds botLogins clientMutationId color comments commitBody commitHeadline commitOID commit_id
    commit_message commit_title committer confidence content description draft duplicateIssueId duplicate_issue_id
    encoding expectedHeadOid head headRefName headRepositoryId head_repo homepage id inReplyTo in_reply_to
    isSuggestion issue issueFieldUpdates issueFields issueId issueTemplate issueType issueTypeId issue_field_values
    labelIds labelableId labels line mergeMethod merge_action merge_method message milestone milestoneId name object
    oid parentIssueId parent_issue_id parents path position projectIds projectV2Ids pullRequestId
    pullRequestReviewCommentId pullRequestReviewId pullRequestReviewThreadId rationale ref repositoryId
    resolutionReason reviewers sha side signature startLine startSide start_line start_side state stateInput
    stateReason state_reason statusId subjectId subjectType subject_type tag tagger teamIds teamSlugs team_reviewers
    threadId threads title tree type union userIds userLogins
  accepted:
    create_pull maintainer_can_modify: &default It is GitHub's default, and gh sends it with every new pull request.
    graphql_create_pull maintainerCanModify: *default
  upstream:
    GET /repos/o/r: {}
    GET /repos/o/r/git/ref/heads/topic: {object: {sha: a}}
    GET /repos/o/r/pulls/1: {node_id: P, merged: false, head: {sha: a}, base: {ref: main}}
    graphql node: {headRefOid: a, baseRefName: main, issues: {nodes: []}}
  first: [{call: GET /repos/o/r/pulls/1}]
  held:
    - call: {call: PATCH /repos/o/r, json: {description: a}}
      flags: >-
        allow_auto_merge allow_forking allow_merge_commit allow_rebase_merge allow_squash_merge allow_update_branch
        archived default_branch delete_branch_on_merge has_issues has_projects has_pull_requests has_wiki is_template
        merge_commit_message merge_commit_title name private pull_request_creation_policy security_and_analysis
        squash_merge_commit_message squash_merge_commit_title use_squash_pr_title_as_default visibility
        web_commit_signoff_required
    - {call: {call: PATCH /repos/o/r/git/refs/heads/topic, json: {sha: b}}, flags: force}
    - {call: {call: PATCH /repos/o/r/pulls/1, json: {}}, flags: maintainer_can_modify}
    - {call: {call: PUT /repos/o/r/pulls/1/merge-async, json: {}}, flags: bypass_rules}
    - call: {call: PUT /repos/o/r/contents/a, json: {branch: topic}}
      with: {branch: {json: {branch: main}}}
    - call: {call: POST /repos/o/r/pulls/1/reviews, json: {}}
      with: {event: {json: {event: APPROVE}}}
    - call: {call: graphql addPullRequestReview, args: {input: {}}}
      with: {event: {args: {input: {event: APPROVE}}}}
    - call: {call: graphql updatePullRequest, args: {input: {}}}
      with: {maintainerCanModify: {args: {input: {maintainerCanModify: true}}}}
    - call: {call: graphql enqueuePullRequest, args: {input: {pullRequestId: P}}}
      with: {jump: {args: {input: {jump: true}}}}
    - call: {call: graphql createCommitOnBranch, args: {input: {branch: {branchName: topic}}}}
      with:
        branch: {args: {input: {branch: {branchName: main}}}}
        fileChanges: {args: {input: {fileChanges: {additions: [{path: .github/workflows/a.yml}]}}}}
    - call: {call: graphql createIssue, args: {input: {repositoryId: R, title: a}}}
      with: &agent {agentAssignment: {args: {input: {agentAssignment: {baseRef: main}}}}}
    - {call: {call: graphql updateIssue, args: {input: {id: I}}}, with: *agent}
    - {call: {call: graphql addAssigneesToAssignable, args: {input: {assignableId: I, assigneeIds: []}}}, with: *agent}
    - {call: {call: graphql replaceActorsForAssignable, args: {input: {}}}, with: *agent}

slack:
  harmless: >-
    as_user attachments blocks channel channel_id channels chunks container_id current_draft_last_updated_ts dialog
    error external_id file file_comment file_ids files function_execution_id hash icon_emoji icon_url initial_comment
    initiator_user_id interactivity_pointer link_names loading_messages markdown_text metadata mrkdwn name outputs
    parse post_at prevent_creation prompts recipient_team_id recipient_user_id reply_broadcast return_im
    session_status source status task_display_mode text thread_ts timestamp title trigger_id ts unfurl_app_links
    unfurl_id unfurl_links unfurl_media unfurled_attachments unfurls user user_auth_blocks user_auth_message
    user_auth_required user_auth_url user_id username users view view_id

aws:
  harmless: >-
    AdditionalInfo AnnotationDirective AttributeDefinitions AttributeUpdates BillingMode Body Bucket BucketKeyEnabled
    BucketNamespace CacheControl ChecksumAlgorithm ChecksumCRC32 ChecksumCRC32C ChecksumCRC64NVME ChecksumMD5
    ChecksumSHA1 ChecksumSHA256 ChecksumSHA512 ChecksumType ChecksumXXHASH128 ChecksumXXHASH3 ChecksumXXHASH64
    ClientRequestToken ClientToken ConditionExpression ConditionalOperator ContentDisposition ContentEncoding
    ContentLanguage ContentLength ContentMD5 ContentType CopySource CopySourceIfMatch CopySourceIfModifiedSince
    CopySourceIfNoneMatch CopySourceIfUnmodifiedSince CopySourceRange CopySourceSSECustomerAlgorithm
    CopySourceSSECustomerKey CopySourceSSECustomerKeyMD5 CpuOptions CreateBucketConfiguration CreditSpecification Data
    DelaySeconds DeletionProtectionEnabled DeliveryStreamName Description DisableApiStop DisableApiTermination DryRun
    EbsOptimized ElasticGpuSpecification ElasticInferenceAccelerators EnablePrimaryIpv6 EnclaveOptions
    EntityMetricData Entries Expected ExpectedBucketOwner ExpectedSourceBucketOwner Expires ExplicitHashKey
    ExpressionAttributeNames ExpressionAttributeValues GlobalSecondaryIndexes GlobalTableSettingsReplicationMode
    HibernationOptions IfMatch IfMatchInitiatedTime IfNoneMatch InstanceInitiatedShutdownBehavior
    InstanceMarketOptions Ipv6AddressCount Ipv6Addresses Item KernelId Key KeySchema LicenseSpecifications
    LocalSecondaryIndexes Location MaintenanceOptions Message MessageAttributes MessageBody MessageDeduplicationId
    MessageGroupId MessageStructure MessageSystemAttributes Metadata MetadataDirective MetadataOptions MetricData
    MinCount Monitoring MpuObjectSize MultipartUpload Name Namespace NetworkPerformanceOptions OnDemandThroughput
    OutpostArn PartNumber PartitionKey Placement PrivateDnsNameOptions PrivateIpAddress QueueUrl RamdiskId
    ReceiptHandle Record Records RequestPayer ReturnConsumedCapacity ReturnItemCollectionMetrics ReturnValues
    ReturnValuesOnConditionCheckFailure SSECustomerKey SSECustomerKeyMD5 SSEKMSEncryptionContext SecretBinary
    SecretString SequenceNumberForOrdering ServerSideEncryption StorageClass StreamARN StreamId StreamName
    StreamSpecification StrictEntityValidation Subject TableClass TableName TagSpecifications Tagging
    TaggingDirective Tags TargetArn TopicArn Type UpdateExpression UploadId VectorIndexes VisibilityTimeout VolumeId
    WriteOffsetBytes deletionProtectionEnabled entity logEvents logGroupClass logGroupName logStreamName
    sequenceToken tags
  accepted:
    store_object SSEKMSKeyId: &key A key of the account's own is the usual case, and cannot be told from another's.
    harmless_repeat SSEKMSKeyId: *key
    create SSESpecification: *key
    create KmsKeyId: *key
    create kmsKeyId: *key
    launch_instances ImageId: &machine No instance is of use without these. It has no role, and IAM can narrow them.
    launch_instances KeyName: *machine
    launch_instances UserData: *machine
    launch_instances SubnetId: *machine
    launch_instances SecurityGroups: *machine
    launch_instances SecurityGroupIds: *machine
    launch_instances NetworkInterfaces: *machine
    launch_instances SecondaryInterfaces: *machine
    launch_instances BlockDeviceMappings: &size The pack counts things and not their price.
    launch_instances CapacityReservationSpecification: *size
    create ProvisionedThroughput: *size
    create WarmThroughput: *size
  held:
    - call: {call: "PUT https://b.s3.amazonaws.com/k", text: a}
      with: &storing
        ACL: {headers: {x-amz-acl: public-read}}
        GrantFullControl: {headers: {x-amz-grant-full-control: id=1}}
        GrantRead: {headers: {x-amz-grant-read: id=1}}
        GrantReadACP: {headers: {x-amz-grant-read-acp: id=1}}
        GrantWrite: {headers: {x-amz-grant-write: id=1}}
        GrantWriteACP: {headers: {x-amz-grant-write-acp: id=1}}
        ObjectLockEventHold: {headers: {x-amz-object-lock-event-hold: "ON"}}
        ObjectLockEventHoldDurationDays: {headers: {x-amz-object-lock-event-hold-duration-days: 1}}
        ObjectLockEventHoldDurationYears: {headers: {x-amz-object-lock-event-hold-duration-years: 1}}
        ObjectLockLegalHoldStatus: {headers: {x-amz-object-lock-legal-hold: "ON"}}
        ObjectLockMode: {headers: {x-amz-object-lock-mode: COMPLIANCE}}
        ObjectLockRetainUntilDate: {headers: {x-amz-object-lock-retain-until-date: "2099-01-01T00:00:00Z"}}
        SSECustomerAlgorithm: {headers: {x-amz-server-side-encryption-customer-algorithm: AES256}}
        WebsiteRedirectLocation: {headers: {x-amz-website-redirect-location: "https://example.test"}}
    - {call: {call: "POST https://b.s3.amazonaws.com/k?uploads"}, with: *storing}
    - call: {call: "PUT https://b.s3.amazonaws.com/"}
      with:
        ObjectLockEnabledForBucket: {headers: {x-amz-bucket-object-lock-enabled: "true"}}
        ObjectOwnership: {headers: {x-amz-object-ownership: ObjectWriter}}
    - call: {call: "aws dynamodb:CreateTable", args: {}}
      flags: ResourcePolicy GlobalTableSourceArn
    - call: {call: "aws secretsmanager:CreateSecret", args: {}}
      flags: AddReplicaRegions CrossAccountPrimaryARN ForceOverwriteReplicaSecret
    - call: {call: "aws sns:CreateTopic", args: {}}
      flags: DataProtectionPolicy
      with: {Attributes: {args: {Attributes.entry.1.key: Policy}}}
    - {call: {call: "aws sns:Publish", args: {}}, flags: PhoneNumber}
    - call: {call: "aws dynamodb:BatchWriteItem", args: {}}
      with: {RequestItems: {args: {RequestItems: {t: [{DeleteRequest: {}}]}}}}
    - call: {call: "aws dynamodb:TransactWriteItems", args: {}}
      with: {TransactItems: {args: {TransactItems: [{Delete: {}}]}}}
    - call: {call: "aws ec2:RunInstances", args: {MaxCount: 1, InstanceType: t3.micro}}
      with:
        IamInstanceProfile: {args: {IamInstanceProfile.Name: admin}}
        InstanceType: {args: {InstanceType: p5.48xlarge}}
        LaunchTemplate: {args: {LaunchTemplate.LaunchTemplateId: lt-1}}
        MaxCount: {args: {MaxCount: 3}}
        Operator: {args: {Operator.Principal: a}}

openai:
  harmless: >-
    attributes chunking_strategy completion_window conversation_id description endpoint expires_after file file_id
    file_ids files include input_file_id items metadata name output_expires_after purpose safety_identifier
    vector_store_id

anthropic:
  harmless: betas expires_in_seconds file requests user_profile_id workspace_id
