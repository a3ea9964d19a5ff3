# Checkvalve's replicas. You bring a Redis and two Secrets: see docs/containers.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [stateful-set.yaml, service.yaml, disruption-budget.yaml, network-policies.yaml]
# The name gets a hash of the files, so a change is rolled out, and a faulty one stops at one pod.
configMapGenerator:
  - name: checkvalve-policies
    files: [policies/shop.yaml]
