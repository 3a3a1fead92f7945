apiVersion: v2
name: lbservice
description: Failover for the pods that reach the API through the kubernetes Service, on every node
version: 0.4.0
appVersion: 0.4.0
# From 1.30, a pod's token names its node.
kubeVersion: ">=1.30.0-0"
