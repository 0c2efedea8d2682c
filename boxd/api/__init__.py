"""The HTTP and WebSocket routes, and who may use them. The logic is in the daemon."""
