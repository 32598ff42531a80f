# An example of a client. It needs the Service's name and its key, and no data.
apiVersion: batch/v1
kind: Job
metadata:
  name: feedline-trainer
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10002
        runAsGroup: 10002
        fsGroup: 10002
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: trainer
          image: feedline-trainer:local
          # The path of the class folders, relative to the servers' root.
          args: ["."]
          env:
            - {name: FEEDLINE_SERVER, value: "tcp://feedline:5600"}
            - {name: FEEDLINE_KEY, value: /keys/client.key}
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
      volumes:
        - name: keys
          secret:
            secretName: feedline-client-key
            defaultMode: 288 # 0440 in octal
