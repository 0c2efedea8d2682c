"""Moves messages between one client and one process: one frame is one line."""
