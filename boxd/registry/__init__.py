"""Saved servers, agents, secrets and tokens: checking an edit, saving it, and publishing the change."""
