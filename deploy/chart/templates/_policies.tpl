{{- /*
The policy for our pods' reports. It takes the chart's context and the kubelets' policy, and differs from that only
in how it knows the writer's node. A token that names no node may write no report.
*/}}
{{- define "lbservice.podPolicy" -}}
{{- $chart := first . }}
{{- $forKubelets := last . -}}
metadata: {name: lbservice-pod-reports}
spec:
  failurePolicy: Fail
  matchConstraints: {{ toJson $forKubelets.spec.matchConstraints }}
  matchConditions:
    - name: written-by-our-pod
      expression: request.userInfo.username == 'system:serviceaccount:{{ $chart.Release.Namespace }}:lbservice'
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      message: a pod may write only the report that has its own node's name
      reason: Forbidden
    {{- toYaml (rest $forKubelets.spec.validations) | nindent 4 }}
{{- end }}

{{- /* A policy, and the binding that puts it in force. It takes their metadata and the policy's spec. */}}
{{- define "lbservice.boundPolicy" -}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{ toJson (first .) }}
spec: {{- toYaml (last .) | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{ toJson (first .) }}
spec: {policyName: {{ (first .).name }}, validationActions: [Deny]}
{{- end }}
