"""Saved servers, agents, secrets and tokens.

Every edit takes the same three steps: it is checked, written to the store, and published as one event of `changes`.
Nothing here stops a process or drops a list. The daemon's reconciler does that when it gets the event.
"""
