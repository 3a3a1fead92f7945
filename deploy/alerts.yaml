groups:
  - name: lbservice
    rules:
      - alert: LbserviceUnreachable
        expr: up{job="lbservice"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "lbservice on {{ $labels.instance }} does not answer, so the node may be cut off."
      - alert: LbserviceNoGoodServer
        expr: sum without (status) (lbservice_pool_status{status=~"fallback|down"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.name }} on {{ $labels.instance }} has no good server."
      - alert: LbserviceRefusingClients
        expr: rate(lbservice_refused_connections_total[2m]) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Pool {{ $labels.name }} on {{ $labels.instance }} refuses clients: {{ $labels.reason }}."
      - alert: LbserviceServerFailed
        expr: lbservice_loadbalancer_server_health == 1 unless lbservice_server_drained == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} is FAILED as seen from {{ $labels.instance }}."
      - alert: LbserviceServerFlapping
        expr: increase(lbservice_transitions_total{to="FAILED"}[15m]) > 4
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} keeps failing and recovering as seen from {{ $labels.instance }}."
      - alert: LbserviceDrainForgotten
        expr: lbservice_server_drained == 1
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.server }} has been drained on {{ $labels.instance }} for six hours."
      - alert: LbserviceCertificateExpiring
        expr: >-
          lbservice_server_certificate_expiry_timestamp_seconds - time() < 14 * 86400
          or lbservice_client_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "A certificate of pool {{ $labels.name }} on {{ $labels.instance }} expires within 14 days."
      - alert: LbserviceNeedsAttention
        expr: lbservice_store_up == 0 or lbservice_reload_failed == 1 or lbservice_source_up == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The store, a reload or discovery fails on {{ $labels.instance }}; see its dashboard."
