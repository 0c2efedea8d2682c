"""LangBot's Box protocol, translated onto the policy, the runtime and the relay that everything else uses."""

from boxd.langbot.routes import LangBot

__all__ = ["LangBot"]
