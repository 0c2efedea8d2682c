"""What becomes of a server that installs or downloads while it runs, which is the job of `box.setup`.

Installers take a host that they cannot reach for a passing fault, and try again for a minute or more. In a sandbox the
refusal is final, so they are told to give up at once.
"""

import re

from boxd.diagnostics import BoxKey, Notice, NoticeCode, SetOption
from boxd.policy.plan import SessionPlan

_NO_RETRIES = {
    "npm_config_fetch_retries": "0",
    "pnpm_config_fetch_retries": "0",
    "YARN_HTTP_RETRY": "0",
    "PIP_RETRIES": "0",
    "UV_HTTP_RETRIES": "0",
}
# With these, a tool takes what a setup has left in its cache, without asking first whether there is a newer release.
_OFFLINE = {"UV_OFFLINE": "1", "HF_HUB_OFFLINE": "1"}

# What npm, pnpm, Yarn, pip, uv and Hugging Face's client print when they cannot reach an index, or cannot write.
_FAILED_DOWNLOAD = re.compile(
    r"npm (?:error|ERR!) code (?:ENOTFOUND|EAI_AGAIN|ECONNREFUSED|ECONNRESET|ENETUNREACH|EROFS|EACCES)"
    r"|ERR_PNPM_META_FETCH_FAIL|There appears to be trouble with your network connection"
    r"|No matching distribution found for|Could not install packages due to an OSError|No module named pip\b"
    r"|externally-managed-environment|Failed to fetch: `http|because the network was disabled"
    r"|Network connectivity is disabled|LocalEntryNotFoundError|OfflineModeIsEnabled"
)
# What Python and Node say of an installer that they ran and that failed. Its own output may have been captured.
_FAILED_INSTALLER = re.compile(
    r"Command (?:'\[|'|failed: )[^\n]{0,200}?\b(?:npm|pnpm|yarn|pip3?|playwright)['\", ]{1,4}(?:install|ci|add)\b"
)

USE_A_SETUP = SetOption(BoxKey.SETUP, purpose="To do that once, at the install")


def installer_variables(session: SessionPlan) -> dict[str, str]:
    """Return the variables that keep the installers in a server's sandbox from waiting for a network that it lacks."""
    if session.network:
        return {}
    if session.hosts is None:
        return _NO_RETRIES | _OFFLINE
    return dict(_NO_RETRIES)


def explain_late_install(text: str) -> Notice | None:
    """If `text` tells of an install or a download that failed in a server's sandbox, return what to do instead."""
    if not (_FAILED_DOWNLOAD.search(text) or _FAILED_INSTALLER.search(text)):
        return None
    return Notice(
        NoticeCode.WRITE_REFUSED,
        "The server tried to install or download something as it ran. "
        "Its code is read-only, and it reaches only the hosts that it was given.",
        (USE_A_SETUP,),
    )
