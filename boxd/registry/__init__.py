"""Saved servers, agents, secrets and tokens.

Every edit takes the same three steps: it is checked, written to the store, and published as one event of `changes`.
Nothing here stops a process or drops a list. The daemon's reconciler does that when it gets the event.

An edit can be cancelled while it is checked, as when its caller's token is revoked. Once the write has begun, it runs
to its end. That part is in the methods named `_commit_...`.
"""
