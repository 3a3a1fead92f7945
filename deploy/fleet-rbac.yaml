# Lets every node read the one ConfigMap that carries fleet-wide drains, and nothing else.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: lbservice-fleet-follower, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lbservice-fleet]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: lbservice-fleet-follower, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lbservice-fleet-follower}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# Bind this to whoever runs "lbservice drain --fleet" and is not a cluster admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: lbservice-fleet-operator, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lbservice-fleet]
    verbs: [get, update, patch]
---
# Made here, since RBAC cannot limit "create" to one name. Applying it again lifts no drain.
apiVersion: v1
kind: ConfigMap
metadata: {name: lbservice-fleet, namespace: kube-system}
