"""Sessions, processes, deadlines and logs. Every task and process has its owner here."""
