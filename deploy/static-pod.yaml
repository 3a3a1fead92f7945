# Goes in /etc/kubernetes/manifests/. The image must be on the node already, or in a registry.
apiVersion: v1
kind: Pod
metadata:
  name: lbservice
  namespace: kube-system
  labels:
    app.kubernetes.io/name: lbservice
spec:
  hostNetwork: true
  # The kubelet reads the number, since it cannot look the class up without the API.
  priorityClassName: system-node-critical
  priority: 2000001000
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: 15
  containers:
    - name: lbservice
      image: localhost/lbservice:latest
      imagePullPolicy: IfNotPresent
      args: [run, --config, /etc/lbservice/lbservice.toml]
      # No CPU limit: throttling would stall every connection of the node.
      resources:
        requests: {cpu: 50m, memory: 100Mi}
      # Never /readyz here: a restart cannot mend the servers, and would cut the connections that work.
      livenessProbe:
        httpGet: {host: 127.0.0.1, port: 9180, path: /healthz}
        initialDelaySeconds: 15
        timeoutSeconds: 10
        failureThreshold: 6
      securityContext:
        # Only to read the kubelet's key.
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      # Folders, not files: a mounted file would not follow a rotation.
      volumeMounts:
        - {name: settings, mountPath: /etc/lbservice, readOnly: true}
        - {name: kubeconfig, mountPath: /etc/kubernetes, readOnly: true}
        - {name: kubelet-pki, mountPath: /var/lib/kubelet/pki, readOnly: true}
        - {name: state, mountPath: /var/lib/lbservice}
  volumes:
    - {name: settings, hostPath: {path: /etc/lbservice, type: Directory}}
    - {name: kubeconfig, hostPath: {path: /etc/kubernetes, type: Directory}}
    - {name: kubelet-pki, hostPath: {path: /var/lib/kubelet/pki, type: DirectoryOrCreate}}
    - {name: state, hostPath: {path: /var/lib/lbservice, type: DirectoryOrCreate}}
