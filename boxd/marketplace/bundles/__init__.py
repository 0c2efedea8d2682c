"""Stores and downloads `.mcpb` bundles, and reads a bundle's manifest into an entry."""
