"""Logs the user in to a remote server, from a terminal. `flow` has the steps, and `callbacks` gets the answer."""
