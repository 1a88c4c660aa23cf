apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rankline.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.minReplicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "rankline.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "rankline.selector" . | nindent 8 }}
    spec:
      {{- include "rankline.pod" . | nindent 6 }}
      # Accepted requests get 10 s, and Triton's queues some more.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 25 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "rankline.selector" . | nindent 14 }}
      initContainers:
        - name: triton
          image: {{ .Values.images.triton | quote }}
          restartPolicy: Always
          command: [sh, /usr/local/bin/start-triton.sh]
          # gRPC takes no API key, and stays on loopback.
          args:
            - --model-repository=/data/models
            - --grpc-port={{ .Values.triton.grpcPort }}
            - --metrics-address=0.0.0.0
            - --metrics-port={{ .Values.triton.metricsPort }}
          env:
            - {name: RANKLINE_TRITON_SOCKET, value: /run/triton/http}
          ports:
            - {name: triton-metrics, containerPort: {{ .Values.triton.metricsPort }}}
          # Triton opens its metrics port last.
          startupProbe:
            httpGet: {path: /metrics, port: {{ .Values.triton.metricsPort }}}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /metrics, port: {{ .Values.triton.metricsPort }}}
            timeoutSeconds: 5
          volumeMounts:
            - {name: models, mountPath: /data/models, readOnly: true}
            - {name: socket, mountPath: /run/triton}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: scratch, mountPath: /tmp, subPath: triton}
          {{- include "rankline.resources" .Values.triton | nindent 10 }}
          {{- include "rankline.unprivileged" . | nindent 10 }}
        {{- range .Values.sidecars }}
        - {{ merge (dict "restartPolicy" "Always") . | toJson }}
        {{- end }}
      containers:
        - name: gateway
          image: {{ .Values.images.gateway | quote }}
          command: [rankline, serve]
          args:
            - {{ printf "--follow=%s" (include "rankline.url" .) | quote }}
            - --repository=/data/models
            - --host=0.0.0.0
            - --port={{ .Values.gateway.port }}
            - --workers={{ .Values.gateway.workers }}
            - --triton-url=127.0.0.1:{{ .Values.triton.grpcPort }}
            - --device={{ ternary "cuda" "cpu" .Values.triton.gpu }}
            {{- range .Values.gateway.args }}
            - {{ quote . }}
            {{- end }}
          {{- include "rankline.env" . | nindent 10 }}
            - name: RANKLINE_WRITE_KEYS
              {{ include "rankline.secret" (list .Values.secret "RANKLINE_WRITE_KEYS") }}
            - name: CLIENT_KEYS
              {{ include "rankline.secret" (list .Values.secret "RANKLINE_READ_KEYS") }}
            - name: METRICS_KEY
              {{ include "rankline.secret" (list .Values.secret "RANKLINE_METRICS_KEY") }}
            - {name: RANKLINE_READ_KEYS, value: "$(CLIENT_KEYS),$(METRICS_KEY)"}
            - {name: RANKLINE_TRITON_SOCKET, value: /run/triton/http}
          ports:
            - {name: http, containerPort: {{ .Values.gateway.port }}}
          startupProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            failureThreshold: {{ div .Values.startSeconds 2 }}
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
            failureThreshold: 9
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote .Values.drainSeconds }}]}
          volumeMounts:
            - {name: models, mountPath: /data/models}
            - {name: socket, mountPath: /run/triton}
            - {name: scratch, mountPath: /tmp, subPath: gateway}
          resources: {{ toJson .Values.gateway.resources }}
          {{- include "rankline.unprivileged" . | nindent 10 }}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: socket, emptyDir: {}}
        - {name: scratch, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
