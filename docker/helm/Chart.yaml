apiVersion: v2
name: rankline
description: Rankline's gateway with its Triton, following releases in an object store
type: application
version: 0.1.0
appVersion: 0.1.0
# Triton is a sidecar container, so that it starts before the gateway and stops after it.
kubeVersion: ">=1.29.0-0"
