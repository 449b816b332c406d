"""Prometheus metrics, their HTTP endpoint, and OpenTelemetry traces."""
