"""The life of a process, from the request for it until it is gone.

`Supervisor.start` takes a `StartRequest`, makes a `ServerProcess`, and runs it as a task. That task asks the `Launcher`
for a plan and a prepared session, starts the program there, and waits for its end. The client holds a `Lease`, through
which it talks to the process. `WarmPool` starts processes ahead of their clients.
"""
