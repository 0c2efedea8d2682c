"""LangBot's Box protocol, translated onto the policy, the runtime and the relay that everything else uses."""

from boxd.langbot.routes import LangBot
from boxd.langbot.services import LangBotServices

__all__ = ["LangBot", "LangBotServices"]
