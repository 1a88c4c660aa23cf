{{- if .Values.nightly.enabled }}
apiVersion: batch/v1
kind: CronJob
metadata:
  {{- include "rankline.metadata" . | nindent 2 }}
spec:
  schedule: {{ .Values.nightly.schedule | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # The next night catches up.
      backoffLimit: 0
      template:
        spec:
          {{- include "rankline.pod" . | nindent 10 }}
          restartPolicy: Never
          containers:
            - name: nightly
              image: {{ .Values.images.training | quote }}
              workingDir: /data
              # Kubernetes would take $(…) for one of its variables.
              command: [sh, -c, {{ .Files.Get "nightly.sh" | replace "$" "$$" | toJson }}]
              {{- include "rankline.env" . | nindent 14 }}
                - {name: URL, value: {{ include "rankline.url" . | quote }}}
                - {name: ITEMS, value: {{ .Values.nightly.items | quote }}}
                - {name: KEEP, value: {{ .Values.nightly.keep | quote }}}
              volumeMounts:
                - {name: scratch, mountPath: /data, subPath: data}
                - {name: scratch, mountPath: /tmp, subPath: tmp}
              {{- include "rankline.resources" .Values.nightly | nindent 14 }}
              {{- include "rankline.unprivileged" . | nindent 14 }}
          volumes:
            - {name: scratch, emptyDir: {}}
{{- end }}
