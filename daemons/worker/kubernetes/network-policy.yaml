apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: shippy-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: shippy-worker
  # A worker listens on no port, so no rule lets anything in.
  policyTypes: [Ingress, Egress]
  egress:
    # The box. This address is reserved for examples: replace it.
    - to:
        - ipBlock: {cidr: 192.0.2.1/32}
      ports:
        - {protocol: TCP, port: 443}
    - to:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
          podSelector:
            matchLabels:
              k8s-app: kube-dns
      ports:
        - {protocol: UDP, port: 53}
        - {protocol: TCP, port: 53}
