{{- define "rankline.selector" -}}
app.kubernetes.io/name: rankline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: gateway
{{- end }}

{{- define "rankline.metadata" -}}
name: {{ .Release.Name | quote }}
labels:
  app.kubernetes.io/name: rankline
  app.kubernetes.io/instance: {{ .Release.Name | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "rankline.url" -}}
{{ required "Set url to where you push releases, such as s3://shop/rankline." .Values.url }}
{{- end }}

{{- define "rankline.pod" -}}
serviceAccountName: {{ .Release.Name | quote }}
automountServiceAccountToken: false
# They would put variables such as RANKLINE_PORT into every container.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "rankline.unprivileged" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes a section of the values that has `resources` and `gpu`. */}}
{{- define "rankline.resources" -}}
{{- $gpu := ternary (dict "limits" (dict "nvidia.com/gpu" 1)) dict .gpu -}}
resources: {{ merge (deepCopy .resources) $gpu | toJson }}
{{- end }}

{{- define "rankline.secret" -}}
valueFrom: {secretKeyRef: {name: {{ index . 0 | quote }}, key: {{ index . 1 }}}}
{{- end }}

{{- define "rankline.env" -}}
envFrom:
  - secretRef: {name: {{ .Values.secret | quote }}}
env:
  # Named, so that no pod starts without it.
  - name: RANKLINE_STORE
    {{ include "rankline.secret" (list .Values.secret "RANKLINE_STORE") }}
  - {name: HOME, value: /tmp}
  {{- range $name, $value := .Values.env }}
  - {name: {{ quote $name }}, value: {{ quote $value }}}
  {{- end }}
{{- end }}
