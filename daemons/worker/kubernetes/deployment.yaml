apiVersion: apps/v1
kind: Deployment
metadata:
  name: shippy-worker
spec:
  # The autoscaler sets the number of replicas.
  template:
    spec:
      hostUsers: false
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than worker.drain_seconds, so that unfinished runs are given back.
      terminationGracePeriodSeconds: 45
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        seccompProfile:
          type: Localhost
          localhostProfile: shippy-worker.json
      containers:
        - name: worker
          image: shippy-worker
          # Anyone may write to the top of an emptyDir, and shippy-box refuses such a directory.
          args: [/state/shippy, --worker-of, $(BOX_URL), --config, /etc/shippy/shippy-worker.toml]
          env:
            - name: BOX_URL
              valueFrom:
                configMapKeyRef: {name: shippy-worker, key: url}
            - name: SHIPPY_TOKEN_FILE
              value: /run/shippy/token
          securityContext:
            # Root of the pod's user namespace, and nobody on the node. Only shippy-box and the probes run as
            # it. The worker and the sandbox helper each get a uid of their own, and no capability.
            runAsUser: 0
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            # The kernel gives a run its own /proc only if nothing covers a part of the pod's.
            procMount: Unmasked
            capabilities:
              drop: [ALL]
              add:
                # Preparing each daemon's folders.
                - CHOWN
                - DAC_OVERRIDE
                - FOWNER
                # Starting the daemons without privilege, and stopping them.
                - SETUID
                - SETGID
                - SETPCAP
                - KILL
          resources:
            requests: {cpu: "2", memory: 16Gi, ephemeral-storage: 20Gi}
            limits: {memory: 16Gi}
          startupProbe:
            exec:
              command: [test, -e, /state/shippy/worker/alive]
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            exec:
              command: [sh, -c, 'test -n "$(find /state/shippy/worker/alive -mmin -1)"']
            periodSeconds: 20
            timeoutSeconds: 10
          readinessProbe:
            exec:
              command: [test, -e, /state/shippy/worker/ready]
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: config, mountPath: /etc/shippy, readOnly: true}
            - {name: token, mountPath: /run/shippy, readOnly: true}
      volumes:
        - name: state
          emptyDir: {sizeLimit: 20Gi}
        - name: config
          configMap: {name: shippy-worker}
        - name: token
          # 0400, so that the sandbox helper cannot read it.
          secret: {secretName: shippy-worker-token, defaultMode: 256}
