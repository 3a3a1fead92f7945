# A job is one cluster. An alert about a server fires once for the cluster, however many nodes see it.
groups:
  - name: lbservice
    rules:
      # 1 or 0, for each node and server. A STANDBY (2) is never FAILED (1), so it is judged by its checks.
      # A passive server, such as a database's replica, is FAILED by design, and is left out.
      - record: lbservice:server_down
        expr: >-
          lbservice_server_missing == 1
          or sum without (result) (increase(lbservice_checks_total{result="pass"}[2m])) == bool 0
          and lbservice_loadbalancer_server_health == 2
          or lbservice_loadbalancer_server_health == bool 1 unless lbservice_server_passive == 1
      # The same for the undrained servers. Of the STANDBY ones, only a missing server and the default count.
      - record: lbservice:server_failing
        expr: >-
          (
            lbservice:server_down and (lbservice_server_missing == 1 or lbservice_server_default == 1)
            or lbservice_loadbalancer_server_health == bool 1
          ) unless (lbservice_server_drained == 1 or lbservice_server_passive == 1)
      # 1 or 0, for each node: one server is good, and others should be. Draining one of two does not count.
      - record: lbservice:one_server_left
        expr: >-
          (
            count without (server) (lbservice_loadbalancer_server_health >= 5 unless lbservice_server_drained == 1) == bool 1
            and ignoring (status) lbservice_pool_status{status="degraded"} == 1
            and (sum without (server) (lbservice:server_failing) > 0 or sum without (server) (lbservice_server_drained) > 1)
          ) or 0 * sum without (status) (lbservice_pool_status)
      - record: lbservice:no_good_server
        expr: sum without (status) (lbservice_pool_status{status=~"fallback|down"}) == 1

      - alert: LbserviceUnreachable
        expr: up{job=~"lbservice.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "lbservice on {{ $labels.instance }} does not answer, so the node may be cut off."
          runbook_url: docs/on-call.md#the-service-does-not-answer
      - alert: LbserviceNoGoodServer
        expr: lbservice:no_good_server and on (job, name) count by (job, name) (lbservice:no_good_server) <= 3
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.name }} on {{ $labels.instance }} has no good server."
          runbook_url: docs/on-call.md#no-server-is-good
      - alert: LbserviceManyNodesWithNoGoodServer
        expr: count by (job, name) (lbservice:no_good_server) > 3
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.name }} has no good server on {{ $value }} nodes."
          runbook_url: docs/on-call.md#no-server-is-good
      - alert: LbserviceRefusingClients
        expr: count by (job, name, reason) (rate(lbservice_refused_connections_total[2m]) > 0)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.name }} refuses clients on {{ $value }} nodes: {{ $labels.reason }}."
          runbook_url: docs/on-call.md#clients-are-refused
      - alert: LbserviceDrainSetAside
        expr: count by (job, name, server) (lbservice_server_drain_set_aside == 1)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} nodes have no other server, and use {{ $labels.server }} despite its drain. Do not stop it."
          runbook_url: docs/on-call.md#a-drain-is-in-the-way
      - alert: LbserviceOneServerLeft
        expr: avg by (job, name) (lbservice:one_server_left) > 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.name }} has only one good server left, as seen from {{ $value | humanizePercentage }} of the nodes."
          runbook_url: docs/on-call.md#only-one-server-is-left
      # Most of the nodes that follow the fleet must say so, since a node whose watch hangs sees no sign of the roll.
      - alert: LbserviceRollStopped
        expr: avg by (job, name) (lbservice_roll_stopped and ignoring (source) lbservice_source_up{source="fleet drains"}) > 0.5
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "A roll of pool {{ $labels.name }} has stopped, and may have left a server drained or down."
          runbook_url: docs/on-call.md#a-roll-has-stopped
      - alert: LbserviceDrainedServerDown
        expr: avg by (job, name, server) (lbservice:server_down and lbservice_server_drained == 1) > 0.5
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.server }} is drained, and has been down for 15 minutes."
          runbook_url: docs/on-call.md#a-drained-server-stays-down

      - alert: LbserviceServerFailed
        expr: avg by (job, name, server) (lbservice:server_failing) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} is failing, as seen from {{ $value | humanizePercentage }} of the nodes."
          runbook_url: docs/on-call.md#a-server-fails
      - alert: LbserviceNodesDisagree
        expr: avg by (job, name, server) (lbservice:server_failing) > 0 <= 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of the nodes see {{ $labels.server }} failing. Look at their network."
          runbook_url: docs/on-call.md#a-server-fails
      - alert: LbserviceListsDisagree
        expr: >-
          count by (job, name, server) (lbservice_loadbalancer_server_health != 2 unless lbservice_server_missing == 1)
          < on (job, name) group_left count by (job, name) (lbservice_pool_status == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value }} of the nodes list {{ $labels.server }}."
          runbook_url: docs/on-call.md#a-node-has-a-warning
      - alert: LbserviceServerFlapping
        expr: |
          count by (job, name, server) (
            increase(lbservice_transitions_total{to="FAILED"}[15m]) > 4
            unless on (job, instance, name, server) time() - lbservice_server_last_drill_timestamp_seconds < 16 * 60
          )
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} keeps failing and recovering, as seen from {{ $value }} nodes."
          runbook_url: docs/on-call.md#a-server-fails
      - alert: LbserviceDrainForgotten
        expr: count by (job, name, server) (lbservice_server_drained == 1)
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} has been drained for six hours, now on {{ $value }} nodes."
          runbook_url: docs/on-call.md#a-drain-is-in-the-way
      # The kubelet renews its certificate while a tenth or more of its lifetime is left, however short that is.
      - alert: LbserviceCertificateExpiring
        expr: >-
          min by (job, name, server) (
            lbservice_server_certificate_expiry_timestamp_seconds - time() < 14 * 86400
            < (lbservice_server_certificate_expiry_timestamp_seconds - lbservice_server_certificate_start_timestamp_seconds) / 10
          )
          or lbservice_client_certificate_expiry_timestamp_seconds - time() < 14 * 86400
          < (lbservice_client_certificate_expiry_timestamp_seconds - lbservice_client_certificate_start_timestamp_seconds) / 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ or $labels.server $labels.instance }} is at the end of its lifetime, with {{ $value | humanizeDuration }} left."
          runbook_url: docs/on-call.md#a-node-has-a-warning
      - alert: LbserviceSourceFailing
        expr: count by (job, name, source) (lbservice_source_up == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Pool {{ $labels.name }} cannot follow {{ $labels.source }} on {{ $value }} nodes."
          runbook_url: docs/on-call.md#a-node-has-a-warning
      - alert: LbserviceNeedsAttention
        expr: lbservice_store_up == 0 or lbservice_reload_failed == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The store or a reload fails on {{ $labels.instance }}; see lbservice status there."
          runbook_url: docs/on-call.md#a-node-has-a-warning
