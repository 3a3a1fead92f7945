{{- $policies := list }}
{{- range .Files.Get "files/fleet-rbac.yaml" | splitList "\n---\n" }}
{{- $object := fromYaml . }}
{{- if eq $object.kind "ValidatingAdmissionPolicy" }}
{{- $policies = append $policies (include "lbservice.podPolicy" (list $ $object) | fromYaml) }}
{{- if $.Values.fleetRoles }}{{ $policies = append $policies $object }}{{ end }}
{{- end }}
{{- $isOwnNamespace := and (eq $object.kind "Namespace") (eq $object.metadata.name $.Release.Namespace) }}
{{- if and $.Values.fleetRoles (not $isOwnNamespace) (not (hasPrefix "ValidatingAdmissionPolicy" $object.kind)) }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}

{{- /*
Helm creates roles before admission policies, and goes on after an error. An install that was refused or interrupted
could thus leave nodes free to write each other's reports. So a hook first makes an interim copy of each policy, and
if that fails, nothing else is made. A second hook, of the same name, removes the copy once the real policy is there.
The real policies cannot be hooks themselves, since Helm deletes a hook before it makes it again.
*/}}
{{- $before := dict "helm.sh/hook" "pre-install,pre-upgrade,pre-rollback" }}
{{- $after := dict
  "helm.sh/hook" "post-install,post-upgrade,post-rollback,post-delete"
  "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded"
}}
{{- range $policies }}
{{- $interim := print .metadata.name "-interim" }}
{{ include "lbservice.boundPolicy" (list .metadata .spec) }}
{{ include "lbservice.boundPolicy" (list (dict "name" $interim "annotations" $before) .spec) }}
{{ include "lbservice.boundPolicy" (list (dict "name" $interim "annotations" $after) .spec) }}
{{- end }}
