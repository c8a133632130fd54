{{- if .Values.devicePlugin.enabled }}
{{- $security := include "gpuplug.pluginSecurity" . | fromYaml -}}
{{ include "gpuplug.daemonSetHead" . }}
  template:
    metadata:
      {{- include "gpuplug.podMetadata" (list . (empty .Values.agent.enabled | ternary "plugin" "agent")) | nindent 6 }}
    spec:
      {{- include "gpuplug.podFields" . | trim | nindent 6 }}
      {{- if .Values.agent.enabled }}
      serviceAccountName: {{ include "gpuplug.fullname" . | quote }}
      # The agent must see every process of the node to know that a GPU is free.
      hostPID: true
      {{- else if and (include "gpuplug.mps" .) .Values.mps.enableHostPID }}
      # The MPS server tells its clients apart by their process IDs.
      hostPID: true
      {{- end }}
      containers:
        - name: plugin
          command: [gpuplug, serve]
          {{- include "gpuplug.container" (list . "plugin-metrics" .Values.port) | nindent 10 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- $own := dict "GPUPLUG_METRICS_ADDRESS" (printf ":%d" (int .Values.port)) }}
            {{- if include "gpuplug.renamesPlugin" . }}
            {{- $_ := set $own "GPUPLUG_RESOURCE_NAME" "nvidia.com/gpu-plugin" }}
            {{- end }}
            {{- include "gpuplug.env" (list . $own "plugin") | trim | nindent 12 }}
          {{- if and $security.privileged (not .Values.runtimeClassName) }}
          # NVML opens /dev/nvidia*, which the device cgroup denies to other containers. With privilege, the plugin
          # needs nothing from NVIDIA's runtime (NVIDIA_VISIBLE_DEVICES=void), which fails when one GPU is lost.
          {{- end }}
          securityContext:
            {{- toYaml $security | nindent 12 }}
          resources:
            {{- include "gpuplug.resources" (list "resources" .Values.resources) | nindent 12 }}
          volumeMounts:
            {{- include "gpuplug.pluginMounts" . | trim | nindent 12 }}
        {{- if .Values.agent.enabled }}
        - name: agent
          command: [gpuplug, agent]
          {{- include "gpuplug.container" (list . "agent-metrics" .Values.agent.port) | nindent 10 }}
          {{- if include "gpuplug.managesMig" . }}
          terminationMessagePath: /run/termination-log # the default would make a file in the host's /dev
          {{- end }}
          # The plugin's settings are repeated, so that `gpuplug doctor` in this container judges by them.
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- $own := include "gpuplug.labelEnv" . | fromYaml }}
            {{- range $name, $value := include "gpuplug.maintenanceEnv" . | fromJson }}
            {{- $_ := set $own $name $value }}
            {{- end }}
            {{- $_ := set $own "GPUPLUG_METRICS_ADDRESS" (printf ":%d" (int .Values.agent.port)) }}
            {{- $_ := set $own "GPUPLUG_UNASSIGNED" (include "gpuplug.dra" . | empty | ternary nil .Values.dra.unassigned) }}
            {{- $_ := set $own "GPUPLUG_STAND_BY" true }}
            {{- include "gpuplug.env" (list . $own "agent") | trim | nindent 12 }}
          # The agent opens /dev/nvidia* too, and reads the environment, root and open files of other users' processes.
          securityContext:
            privileged: true
          resources:
            {{- include "gpuplug.resources" (list "agent.resources" .Values.agent.resources) | nindent 12 }}
          volumeMounts:
            {{- include "gpuplug.agentMounts" . | trim | nindent 12 }}
            {{- include "gpuplug.apiMount" . | nindent 12 }}
        {{- end }}
        {{- if include "gpuplug.dra" . }}
        - name: dra
          command: [gpuplug, dra]
          {{- include "gpuplug.container" (list . "dra-metrics" .Values.dra.port) | nindent 10 }}
          terminationMessagePath: /run/termination-log # the default would make a file in the host's /dev
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- $gates := list }}
            {{- range $gate, $on := .Values.dra.featureGates }}
            {{- $gates = append $gates (printf "%s=%v" $gate $on) }}
            {{- end }}
            {{- $own := dict "GPUPLUG_METRICS_ADDRESS" (printf ":%d" (int .Values.dra.port)) }}
            {{- $_ := set $own "FEATURE_GATES" ($gates | default nil) }}
            {{- $_ := set $own "CONSUMABLE_SHARES" .Values.dra.consumableShares }}
            {{- $_ := set $own "GPUPLUG_LOST_GPU_TAINT" .Values.dra.lostGpuTaint }}
            {{- $_ := set $own "GPUPLUG_STAND_BY" true }}
            {{- include "gpuplug.env" (list . $own "dra") | trim | nindent 12 }}
          # It opens /dev/nvidia*. As claims ask, it makes MIG instances, sets compute modes and changes a GPU's driver.
          securityContext:
            privileged: true
          resources:
            {{- include "gpuplug.resources" (list "dra.resources" .Values.dra.resources) | nindent 12 }}
          volumeMounts:
            {{- include "gpuplug.draMounts" . | trim | nindent 12 }}
            {{- include "gpuplug.apiMount" . | nindent 12 }}
        {{- end }}
        {{- if include "gpuplug.mps" . }}
        - name: mps
          command: [gpuplug, mps]
          {{- /* `helm upgrade --reuse-values` from a release without this value gives none. */}}
          {{- $mpsPort := .Values.mps.port | default 9414 }}
          {{- include "gpuplug.container" (list . "mps-metrics" $mpsPort) | nindent 10 }}
          env:
            {{- $own := dict "GPUPLUG_MPS_METRICS_ADDRESS" (printf ":%d" (int $mpsPort)) }}
            {{- $_ := set $own "GPUPLUG_STAND_BY" true }}
            {{- include "gpuplug.env" (list . $own "mps") | trim | nindent 12 }}
          # It opens /dev/nvidia*, and sets each shared GPU's compute mode.
          securityContext:
            privileged: true
          resources:
            {{- include "gpuplug.resources" (list "mps.resources" .Values.mps.resources) | nindent 12 }}
          volumeMounts:
            {{- include "gpuplug.mpsMounts" . | trim | nindent 12 }}
        {{- end }}
      volumes:
        {{- include "gpuplug.volumes" . | trim | nindent 8 }}
        {{- include "gpuplug.apiVolume" . | nindent 8 }}
{{- end }}
