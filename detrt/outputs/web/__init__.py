"""--web: a page with the live overlay, a health check and Prometheus metrics."""
