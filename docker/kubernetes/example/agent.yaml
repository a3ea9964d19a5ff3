# Stands in for your agent. Its image needs Checkvalve installed, for `checkvalve run`.
apiVersion: batch/v1
kind: Job
metadata:
  name: agent
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {checkvalve-role: agent}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: registry.example/checkvalve
          command: [checkvalve, run, --]
          args:
            - python
            - -c
            - import urllib.request as u; print(u.urlopen("https://api.shop.example/orders").read())
          env:
            - name: CHECKVALVE_GATEWAY_URL
              value: http://checkvalve:8081
            - name: CHECKVALVE_TOKEN
              valueFrom:
                secretKeyRef: {name: agent, key: token}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
