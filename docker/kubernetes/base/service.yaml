# Keep the pods' port numbers: `run` asks a replica for its proxy port, and dials that here.
apiVersion: v1
kind: Service
metadata:
  name: checkvalve
spec:
  selector: {app.kubernetes.io/name: checkvalve}
  ports:
    - {name: proxy, port: 8080, targetPort: proxy}
    - {name: gateway, port: 8081, targetPort: gateway}
    - {name: admin, port: 8082, targetPort: admin}
