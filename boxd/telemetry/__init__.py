"""What boxd records: the audit log, the call history, servers' logs and metrics, all with keys masked."""
