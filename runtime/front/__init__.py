"""The front process, which never imports torch: the service, its generations, diagnostics, logs and the fleet."""
