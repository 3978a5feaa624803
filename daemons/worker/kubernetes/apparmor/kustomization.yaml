# For nodes with AppArmor, where the runtime's default profile forbids the sandbox's mounts.
# It is not in the base, because a node without AppArmor refuses a pod that names a profile.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: shippy-worker}
    patch: |
      - op: add
        path: /spec/template/spec/securityContext/appArmorProfile
        value: {type: Localhost, localhostProfile: shippy-worker-pod}
