apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "rankline.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rankline.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "rankline.selector" . | nindent 4 }}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: triton-metrics, port: {{ .Values.triton.metricsPort }}}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rankline.metadata" $ | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rankline.selector" $ | nindent 6 }}
  policyTypes: [Ingress]
  # A rule with an empty `from` would let everyone in.
  ingress:
    {{- with .clients }}
    - from: {{ toJson . }}
      ports: [{port: {{ $.Values.gateway.port }}}]
    {{- end }}
    {{- with .monitors }}
    - from: {{ toJson . }}
      ports: [{port: {{ $.Values.gateway.port }}}, {port: {{ $.Values.triton.metricsPort }}}]
    {{- end }}
{{- end }}
{{- end }}
{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "rankline.metadata" . | nindent 2 }}
    {{- range $name, $value := .Values.serviceMonitor.labels }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rankline
      app.kubernetes.io/instance: {{ .Release.Name | quote }}
  endpoints:
    - port: http
      authorization:
        credentials: {name: {{ .Values.secret | quote }}, key: RANKLINE_METRICS_KEY}
    - port: triton-metrics
{{- end }}
