# The servers. docs/cluster.md says how to make the image, the Secret and the volume claim.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: feedline
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: feedline
  strategy:
    rollingUpdate:
      # Replace one pod at a time, so that an update needs no spare GPU.
      maxSurge: 0
      maxUnavailable: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: feedline
    spec:
      automountServiceAccountToken: false
      # A Service named feedline would add FEEDLINE_* variables of its own.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        # A Secret's files belong to root. This group is how the server reads them.
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
          effect: NoSchedule
      containers:
        - name: server
          image: feedline:local
          args: [serve]
          env:
            - {name: FEEDLINE_ROOT, value: /data}
            - {name: FEEDLINE_BIND, value: "tcp://0.0.0.0:5600"}
            - {name: FEEDLINE_KEYS, value: /keys}
            - {name: FEEDLINE_DEVICE, value: gpu}
            - {name: FEEDLINE_THREADS, value: "4"}
            - {name: FEEDLINE_METRICS, value: "0.0.0.0:9600"}
            - {name: FEEDLINE_LOG_FORMAT, value: json}
            # Shared memory is off, because no trainer runs in this pod.
            - {name: FEEDLINE_SHARED_MEMORY, value: "0"}
          ports:
            - {name: batches, containerPort: 5600}
            - {name: metrics, containerPort: 9600}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            # Leaves time for the start-up check to wait out a decoder that hangs.
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests:
              cpu: "4"
              memory: 8Gi
            limits:
              memory: 16Gi
              nvidia.com/gpu: 1
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: cache, mountPath: /var/cache/feedline}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: feedline-data, readOnly: true}
        - name: keys
          secret:
            secretName: feedline-server-keys
            defaultMode: 288 # 0440 in octal
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
