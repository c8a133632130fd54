{{- if and .Values.gfd.enabled (not .Values.devicePlugin.enabled) }}
{{- $name := include "gpuplug.fullname" . | quote }}
{{- $namespace := include "gpuplug.namespace" . | quote }}
{{- $security := .Values.gfd.securityContext | default (dict "privileged" true) -}}
# Labels alone, for nodes on which another device plugin runs.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
rules:
  # To follow its own node's labels, and to write those about GPUs.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
{{ include "gpuplug.daemonSetHead" . }}
  template:
    metadata:
      {{- include "gpuplug.podMetadata" (list . "labels") | nindent 6 }}
    spec:
      {{- include "gpuplug.podFields" . | trim | nindent 6 }}
      serviceAccountName: {{ $name }}
      containers:
        - name: labels
          command: [gpuplug, labels]
          {{- include "gpuplug.container" (list . "labels-metrics" .Values.port) | nindent 10 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- $own := dict "GPUPLUG_METRICS_ADDRESS" (printf ":%d" (int .Values.port)) "GPUPLUG_HOST_ROOT" "/host" }}
            {{- $runtime := include "gpuplug.runtimeEnv" (list . $security) | fromYaml }}
            {{- $layers := list (include "gpuplug.sharedEnv" . | fromJson) (include "gpuplug.labelEnv" . | fromYaml) $runtime $own .Values.env }}
            {{- include "gpuplug.variables" $layers | trim | nindent 12 }}
          securityContext:
            {{- toYaml $security | nindent 12 }}
          resources:
            {{- include "gpuplug.resources" (list "resources" .Values.resources) | nindent 12 }}
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: {{ .Values.hostRootPropagation | quote }}}
            {{- if .Values.nvidiaDriverRoot }}
            - {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: {{ .Values.hostRootPropagation | quote }}}
            {{- end }}
            - {name: state, mountPath: /var/lib/gpuplug}
            - {name: run, mountPath: /run/gpuplug}
            {{- if include "gpuplug.configMap" . }}
            - {name: configs, mountPath: /available-configs, readOnly: true}
            {{- end }}
            {{- include "gpuplug.apiMount" . | nindent 12 }}
      volumes:
        # The driver's files and the device nodes.
        - name: host
          hostPath: {path: {{ (.Values.hostPaths | default dict).root | default "/" | quote }}, type: Directory}
        {{- with .Values.nvidiaDriverRoot }}
        - name: driver-root
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
        # Not the host's, where a device plugin of gpuplug's may keep its own files.
        - {name: state, emptyDir: {}}
        - {name: run, emptyDir: {}}
        {{- with include "gpuplug.configMap" . }}
        - name: configs
          configMap: {name: {{ quote . }}}
        {{- end }}
        {{- include "gpuplug.apiVolume" . | nindent 8 }}
{{- end }}
