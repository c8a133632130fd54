{{- if .Values.fabric.enabled }}
{{- $fabric := .Values.fabric }}
{{- $name := include "gpuplug.fabricName" . }}
{{- $namespace := required "fabric.namespace is empty; name one for the controller" $fabric.namespace }}
{{- if eq (empty $fabric.config) (empty $fabric.configMap) }}
{{- fail "fabric.enabled needs the fabric file: set either fabric.config or fabric.configMap" }}
{{- end }}
{{- $file := kindIs "string" $fabric.config | ternary $fabric.config (toYaml $fabric.config) }}
{{- if and $fabric.createNamespace (not (has $namespace (list .Release.Namespace (include "gpuplug.namespace" .)))) }}
---
# The controller may write every ConfigMap of its namespace, so it has one of its own.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote $namespace }}
  labels:
    pod-security.kubernetes.io/enforce: restricted
  annotations:
    helm.sh/resource-policy: keep # it holds the records of what is attached
{{- end }}
{{- if $fabric.config }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpuplug.fabricMetadata" . | nindent 2 }}
  namespace: {{ quote $namespace }}
data:
  fabric.yaml: {{ toJson $file }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpuplug.fabricMetadata" . | nindent 2 }}
  namespace: {{ quote $namespace }}
spec:
  replicas: {{ int $fabric.replicas }}
  selector:
    matchLabels:
      {{- include "gpuplug.fabricSelector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpuplug.fabricSelector" . | nindent 8 }}
      {{- if $fabric.config }}
      annotations:
        checksum/fabric-file: {{ sha256sum $file | quote }} # it is read only at the start
      {{- end }}
    spec:
      serviceAccountName: {{ quote $name }}
      {{- with $fabric.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- range $field, $value := merge (pick $fabric "nodeSelector" "tolerations") (pick .Values "imagePullSecrets") }}
      {{- with $value }}
      {{ $field }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "gpuplug.fabricSelector" . | nindent 20 }}
      securityContext:
        runAsNonRoot: true
        {{- $user := kindIs "invalid" $fabric.runAsUser | ternary 65534 $fabric.runAsUser }}
        {{- with $user }}
        runAsUser: {{ int . }}
        runAsGroup: {{ int . }}
        fsGroup: {{ int . }}
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: fabric
          command: [gpuplug, fabric]
          {{- include "gpuplug.container" (list . "fabric-metrics" $fabric.port) | nindent 10 }}
          env:
            {{- $own := dict
              "GPUPLUG_METRICS_ADDRESS" (printf ":%d" (int $fabric.port))
              "GPUPLUG_FABRIC_NAMESPACE" $namespace
              "GPUPLUG_FABRIC_IDLE" $fabric.idleSeconds
              "GPUPLUG_FABRIC_DEADLINE" $fabric.deadlineSeconds
              "GPUPLUG_FABRIC_RETRY" $fabric.retrySeconds
              "GPUPLUG_FABRIC_POLL" $fabric.pollSeconds
              "GPUPLUG_LOG_LEVEL" .Values.logLevel
              "GPUPLUG_LOG_FORMAT" .Values.logFormat
              "NVIDIA_VISIBLE_DEVICES" "void"
            }}
            {{- include "gpuplug.variables" (list $own .Values.env) | trim | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            {{- include "gpuplug.resources" (list "fabric.resources" $fabric.resources) | nindent 12 }}
          volumeMounts:
            - {name: fabric-file, mountPath: /etc/gpuplug, readOnly: true}
            {{- if $fabric.credentialsSecret }}
            - {name: credentials, mountPath: /etc/gpuplug-credentials, readOnly: true}
            {{- end }}
      volumes:
        - name: fabric-file
          configMap: {name: {{ $fabric.configMap | default $name | quote }}}
        {{- with $fabric.credentialsSecret }}
        - name: credentials
          secret: {secretName: {{ quote . }}, defaultMode: 288} # 0440
        {{- end }}
{{- end }}
