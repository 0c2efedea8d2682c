"""The HTTP and WebSocket routes, and the checks of who may use them.

A route parses its request, calls one part of the daemon, and shapes the reply. The logic is in those parts.

A request passes through the web server (`server`), the check of its token (`auth`), and then a route. `app` lists the
modules that have routes. `parameters` and `bodies` have what a route is given, and `replies` what it returns.
`schemas` has the shape of each reply, and `openapi` publishes those.
"""
