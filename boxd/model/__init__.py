"""What users and operators write: server specs, commands, profiles and the config file."""
