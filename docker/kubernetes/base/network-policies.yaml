# A pod with the label `checkvalve-role: agent` reaches the two doors and the cluster's DNS.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: checkvalve-agents
spec:
  podSelector:
    matchLabels: {checkvalve-role: agent}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: checkvalve}
      ports:
        - {protocol: TCP, port: 8080}
        - {protocol: TCP, port: 8081}
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
          podSelector:
            matchLabels: {k8s-app: kube-dns}
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
---
# The doors are for agents, and the admin port for pods with `checkvalve-role: operator`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: checkvalve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: checkvalve}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {checkvalve-role: agent}
      ports:
        - {protocol: TCP, port: 8080}
        - {protocol: TCP, port: 8081}
    - from:
        - podSelector:
            matchLabels: {checkvalve-role: operator}
      ports:
        - {protocol: TCP, port: 8082}
