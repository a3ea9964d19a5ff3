# Not a Deployment: a replica notices a lost store by a file in its home, which must outlive the pod.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: checkvalve
  labels: {app.kubernetes.io/name: checkvalve}
spec:
  replicas: 2
  serviceName: checkvalve
  podManagementPolicy: Parallel # no replica is ready while the store is down, and each must start
  selector:
    matchLabels: {app.kubernetes.io/name: checkvalve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: checkvalve}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40 # 5 for preStop, and 25 for calls in flight
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: checkvalve}
      containers:
        - name: checkvalve
          image: registry.example/checkvalve # build docker/Dockerfile, and name it in your overlay
          args: [serve, --require-auth, --unknown-hosts, block, --policies, /etc/checkvalve]
          env:
            - name: CHECKVALVE_LOG_FORMAT
              value: json
            - name: CHECKVALVE_REDIS
              valueFrom:
                secretKeyRef: {name: checkvalve, key: redis-url}
            - name: CHECKVALVE_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: checkvalve, key: secret.key}
            - name: CHECKVALVE_TOKEN
              valueFrom:
                secretKeyRef: {name: checkvalve, key: admin.token}
          ports:
            - {name: proxy, containerPort: 8080}
            - {name: gateway, containerPort: 8081}
            - {name: admin, containerPort: 8082}
          startupProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 60
          # Not /readyz, which fails while Redis is down: a restart would not help that.
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            timeoutSeconds: 8
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 8
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"] # until the Service sends it no new connection
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: home, mountPath: /var/lib/checkvalve}
            - {name: ca, mountPath: /var/lib/checkvalve/ca, readOnly: true}
            - {name: policies, mountPath: /etc/checkvalve, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: ca # one for all replicas, as an agent may reach any
          secret: {secretName: checkvalve-ca, defaultMode: 288} # 0440
        - name: policies
          configMap: {name: checkvalve-policies}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: home
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
