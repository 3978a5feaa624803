# Workers as unprivileged pods. shippy-kubernetes(7) has an overlay to start from.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - network-policy.yaml
  - autoscaler.yaml
labels:
  - pairs:
      app.kubernetes.io/name: shippy-worker
    includeSelectors: true
configMapGenerator:
  - name: shippy-worker
    literals:
      - url=https://cache.example
    files:
      - shippy-worker.toml
