"""The camera monitor as a service: a status page, Prometheus metrics, a webhook and MQTT."""
