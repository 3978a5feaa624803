apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shippy-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: shippy-worker}
  # Two, so that one can audit the other.
  minReplicas: 2
  maxReplicas: 10
  metrics:
    # The sum of waiting and running jobs, so that a busy pod counts as needed.
    - type: External
      external:
        metric: {name: shippy_queue_jobs}
        target: {type: AverageValue, averageValue: "20"}
  behavior:
    # A new pod starts with no toolchain and no inputs.
    scaleDown: {stabilizationWindowSeconds: 600}
