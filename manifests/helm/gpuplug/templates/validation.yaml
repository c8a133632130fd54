{{- include "gpuplug.check" . }}
