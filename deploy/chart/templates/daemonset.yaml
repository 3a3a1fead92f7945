{{- /* "helm upgrade --reuse-values" from a chart that lacked these two values leaves them unset. */ -}}
{{- $soakSeconds := .Values.soakSeconds | default 20 -}}
{{- $secondsToProve := add (.Values.startSeconds | default 100) $soakSeconds -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: lbservice
  namespace: {{ .Release.Namespace }}
  labels: {{- include "lbservice.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "lbservice.labels" . | nindent 6 }}
  # The new pod starts beside the old one, and takes its connections over.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ .Values.maxSurge | toJson }}, maxUnavailable: 0}
  template:
    metadata:
      labels: {{- include "lbservice.labels" . | nindent 8 }}
    spec:
      hostNetwork: true
      serviceAccountName: lbservice
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      priorityClassName: {{ .Values.priorityClassName | quote }}
      imagePullSecrets: {{ .Values.imagePullSecrets | toJson }}
      nodeSelector: {{ .Values.nodeSelector | toJson }}
      tolerations: {{ .Values.tolerations | toJson }}
      affinity: {{ .Values.affinity | toJson }}
      containers:
        # It declares no ports, since the scheduler would then keep two pods off one node.
        - name: lbservice
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -c
            - | {{- .Files.Get "files/pod.sh" | nindent 14 }}
            - pod
            - /run/pod
          args:
            - --in-cluster
            - --fleet
            {{- if .Values.pods }}
            - --pods
            {{- end }}
            {{- range .Values.steer }}
            - {{ printf "--steer=%s" . | quote }}
            {{- end }}
            - --listen={{ .Values.listen }}
            - --admin=127.0.0.1:{{ .Values.adminPort }}
            {{- if or .Values.monitor.enabled .Values.podMonitor.enabled }}
            - --monitor=[$(NODE_ADDRESS)]:{{ .Values.monitor.port }}
            {{- end }}
            {{- range .Values.servers }}
            - {{ printf "--server=%s" . | quote }}
            {{- end }}
            {{- range .Values.extraArgs }}
            - {{ . | quote }}
            {{- end }}
          env:
            - {name: STATE_DIRECTORY, value: /var/lib/lbservice}
            - {name: SOAK_SECONDS, value: {{ $soakSeconds | quote }}}
            - {name: NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          resources: {{ .Values.resources | toJson }}
          # This holds a bad upgrade back. When it gives up, the process is stopped, and the old pod serves again.
          # There is no readiness probe, on purpose: the controller deletes an old pod that turns unready.
          startupProbe:
            exec: {command: [test, -e, /run/pod/proven]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: {{ div (add1 $secondsToProve) 2 }}
          # Never /readyz here: a restart cannot mend the servers, and would cut the connections that work.
          # After a handover, an old pod's probe reaches the new process. So it outwaits a new pod that hangs.
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: {{ .Values.adminPort }}, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: {{ div (add $secondsToProve 60) 10 }}
          securityContext:
            # Only root keeps a capability in a container, and owns the node's folder.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [{{ if or .Values.pods .Values.steer }}NET_ADMIN, NET_RAW{{ end }}]}
            seccompProfile: {type: RuntimeDefault}
            seLinuxOptions: {{ .Values.seLinuxOptions | toJson }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lbservice}
            - {name: pod, mountPath: /run/pod}
      volumes:
        - {name: state, hostPath: {path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate}}
        - {name: pod, emptyDir: {}}
