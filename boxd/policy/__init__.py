"""Turns a spec into a plan, or refuses it. Nothing reaches a backend except as a plan."""
