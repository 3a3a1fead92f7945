# All that a fleet needs in its cluster (Kubernetes 1.30 or newer). Applying it again lifts no drain.

# Nodes read the one ConfigMap that carries the orders.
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
# Each node keeps a report in this namespace. RBAC cannot hold a node to its own, so the policy does.
apiVersion: v1
kind: Namespace
metadata: {name: lbservice}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: lbservice-fleet-reports}
spec:
  failurePolicy: Fail
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: lbservice}
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [configmaps]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: written-by-a-node
      expression: "'system:nodes' in request.userInfo.groups"
  validations:
    - expression: request.userInfo.username == 'system:node:' + object.metadata.name
      message: a node may write only the report that has its own name
      reason: Forbidden
    - expression: >-
        has(object.metadata.ownerReferences) && !has(object.metadata.finalizers)
        && object.metadata.ownerReferences.all(o, o.apiVersion == 'v1' && o.kind == 'Node' && o.name == object.metadata.name)
        && size(object.metadata.ownerReferences) == 1 && size(object.metadata.ownerReferences[0].uid) <= 64
      message: a report must be owned by its Node alone, so that it goes when the Node does
      reason: Forbidden
    - expression: >-
        has(object.data) && !has(object.binaryData)
        && object.data.all(key, key == 'report' && size(bytes(object.data[key])) <= 65536)
      message: a report is one entry named report, of 65,536 bytes at most
      reason: Forbidden
    # A writer may send managedFields of its own. The API server's have three levels of short keys.
    - expression: >-
        !has(object.metadata.annotations) && !has(object.metadata.labels)
        && (!has(object.metadata.managedFields) || size(object.metadata.managedFields) <= 10
        && object.metadata.managedFields.all(m, (!has(m.apiVersion) || m.apiVersion == 'v1') && (!has(m.fieldsV1) || [m.fieldsV1].all(a,
          size(a) <= 4 && a.all(i, size(i) <= 99 && [a[i]].all(b,
          size(b) <= 4 && b.all(j, size(j) <= 99 && [b[j]].all(c,
          size(c) <= 4 && c.all(k, size(k) <= 99 && size(c[k]) == 0)))))))))
      message: a report carries nothing else, such as annotations or labels
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: lbservice-fleet-reports}
spec:
  policyName: lbservice-fleet-reports
  validationActions: [Deny]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: lbservice-fleet-reporter, namespace: lbservice}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: lbservice-fleet-reporter, namespace: lbservice}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lbservice-fleet-reporter}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
---
# An operator who is not a cluster admin needs all three of these roles. The group lbservice:operators has them.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: lbservice-fleet-operator, namespace: kube-system}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [lbservice-fleet]
    verbs: [get, update, patch]
  # A roll waits for a host's control-plane pods to be Ready again. Without this rule it warns, and goes on.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: lbservice-fleet-operator, namespace: lbservice}
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: lbservice-fleet-operator}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [endpoints]
    resourceNames: [kubernetes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: lbservice-fleet-operators-group, namespace: kube-system}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lbservice-fleet-operator}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "lbservice:operators"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: lbservice-fleet-operators-group, namespace: lbservice}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: lbservice-fleet-operator}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "lbservice:operators"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: lbservice-fleet-operators-group}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: lbservice-fleet-operator}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "lbservice:operators"}
---
# Made here, since RBAC cannot limit "create" to one name. It comes last: its annotation tells the nodes to report.
apiVersion: v1
kind: ConfigMap
metadata:
  name: lbservice-fleet
  namespace: kube-system
  annotations: {lbservice/reporting: "on"}
