"""Tools, resources and prompts across servers."""
