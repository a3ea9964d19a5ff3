apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: checkvalve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: checkvalve}
