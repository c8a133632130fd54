# Prometheus rules: a plain rule file, not a Kubernetes object. See docs/guides/monitoring.md.
groups:
  - name: gpuplug
    rules:
      # The fabric controller belongs to no node.
      - alert: GpuplugNotReady
        expr: >-
          (gpuplug_ready == 0) * on (job, instance) group_left (node) gpuplug_node_info
          or on (job, instance) gpuplug_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "gpuplug on {{ or $labels.node $labels.instance }} cannot serve. /readyz and `gpuplug doctor` say why."
      - alert: GpuplugKeepsRegistering
        expr: (increase(gpuplug_registrations_total[15m]) > 5) * on (job, instance) group_left (node) gpuplug_node_info
        labels: {severity: warning}
        annotations:
          summary: "The kubelet of {{ $labels.node }} keeps dropping {{ $labels.resource }}."
      # One alert, however many processes report the GPU. The range carries it over a restart of their pod.
      - alert: GpuplugDeviceUnhealthy
        expr: max by (node, gpu, cause) (max_over_time(gpuplug_gpu_unhealthy[2m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.node }} is unhealthy: {{ $labels.cause }}."
      - alert: GpuplugSlowAnswers
        expr: >-
          (histogram_quantile(0.99, rate(gpuplug_rpc_duration_seconds_bucket[15m])) > 0.1)
          * on (job, instance) group_left (node) gpuplug_node_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.method }} on {{ $labels.node }} is slow, which delays the start of pods."
      - alert: GpuplugReleaseStuck
        expr: >-
          (gpuplug_pending_release_age_seconds > 300)
          * on (job, instance, atoms, from) group_left (reason) gpuplug_pending_release_blocker
          * on (job, instance) group_left (node) gpuplug_node_info
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.atoms }} on {{ $labels.node }} has not left {{ $labels.from }}: {{ $labels.reason }}. See `gpuplug status`."
      - alert: GpuplugAssignmentRefused
        expr: gpuplug_assignment_refused * on (job, instance) group_left (node) gpuplug_node_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} refuses {{ $labels.assignment }} for {{ $labels.atoms }}: {{ $labels.reason }}."
      # Only where the agent knows a GPU: on other nodes, the lack of one is its standing problem.
      - alert: GpuplugAgentProblem
        expr: >-
          (gpuplug_agent_problems > 0 and on (job, instance) gpuplug_gpu)
          * on (job, instance) group_left (node) gpuplug_node_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The agent on {{ $labels.node }} has a problem. See `gpuplug status`."
      # The next four need /metrics/gpus.
      - alert: GpuplugPodIdle
        expr: max by (node, gpu, gpu_instance, pod_namespace, pod_name) (gpuplug_pod_gpu_idle_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "The pod {{ $labels.pod_namespace }}/{{ $labels.pod_name }} has not used {{ $labels.gpu }} on {{ $labels.node }} for {{ $value | humanizeDuration }}."
      - alert: GpuplugHoldIdle
        expr: max by (node, gpu, gpu_instance, hold) (gpuplug_hold_gpu_idle_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "The hold {{ $labels.hold }} has not used {{ $labels.gpu }} on {{ $labels.node }} for {{ $value | humanizeDuration }}."
      # Each model has a limit of its own. The fixed one is for a GPU that does not tell it.
      - alert: GpuplugGpuHot
        expr: >-
          max by (node, gpu) (
            gpuplug_gpu_temperature_celsius >= gpuplug_gpu_slowdown_temperature_celsius - 3
            or (gpuplug_gpu_temperature_celsius >= 90 unless gpuplug_gpu_slowdown_temperature_celsius)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.node }} is at {{ $value }} °C. Check its cooling."
      # A busy GPU at its power cap is normal. Throttling comes and goes, so most of the time is enough.
      - alert: GpuplugGpuThrottled
        expr: max by (node, gpu, reason) (avg_over_time(gpuplug_gpu_throttled{reason!="power-cap"}[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} on {{ $labels.node }} is throttled: {{ $labels.reason }}. Check its cooling and power supply."
      - alert: GpuplugFabricGpuStuck
        expr: gpuplug_fabric_gpu_state_age_seconds{state=~"announcing|attaching|arriving|releasing|detaching"} > 300
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} is still {{ $labels.state }} on {{ $labels.node }}. See `gpuplug status --fabric`."
      - alert: GpuplugFabricGpuFailed
        expr: gpuplug_fabric_gpu_state_age_seconds{state="resting"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu }} failed on {{ $labels.node }} and is withdrawn. See `gpuplug status --fabric`."
      # Silent where no controller is scraped.
      - alert: GpuplugFabricHasNoLeader
        expr: max(gpuplug_fabric_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No fabric controller leads, so no GPU is attached or detached."
