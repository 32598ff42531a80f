# Headless: the name resolves to every ready pod, and each loader spreads its work over them.
apiVersion: v1
kind: Service
metadata:
  name: feedline
  labels:
    app.kubernetes.io/name: feedline
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: feedline
  ports:
    - {name: batches, port: 5600, targetPort: batches}
    - {name: metrics, port: 9600, targetPort: metrics}
