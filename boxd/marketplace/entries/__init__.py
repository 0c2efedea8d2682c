"""A published server as boxd knows it, whatever format it came in, and the spec that it becomes. No I/O."""
