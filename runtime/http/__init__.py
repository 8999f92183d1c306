"""The HTTP server: sockets, limits, keys, tenants, metrics and the dashboard."""
