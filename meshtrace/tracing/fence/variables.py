"""The environment variables that keep well-behaved libraries from running into the fence."""

import re
from collections.abc import Mapping

#: The documented switches of loggers that would report a made-up run to a server.
LOGGERS_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    # MLflow has no switch. mlflow-skinny has only the store in plain files, which must be allowed.
    "MLFLOW_TRACKING_URI": "file:meshtrace-mlruns",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_FOR_THE_PROXY = re.compile(
    r"HF_ENDPOINT|REQUESTS_CA_BUNDLE|SSL_CERT_(FILE|DIR)|(?i:(https?|no)_proxy)"
)


def hub_settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that say how the Hugging Face hub is reached."""
    return {name: value for name, value in variables.items() if _FOR_THE_PROXY.fullmatch(name)}


def through_proxy(port: int, variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that send the hub's clients to our proxy, and past any other."""
    others = variables.get("no_proxy") or variables.get("NO_PROXY")
    direct = "*" if others == "*" else ",".join(filter(None, ("127.0.0.1", "localhost", others)))
    return {
        "HF_ENDPOINT": f"http://127.0.0.1:{port}",
        "HF_HUB_DISABLE_XET": "1",  # Xet would connect to its own servers.
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",  # So would datasets, to count a download.
        "no_proxy": direct,
        "NO_PROXY": direct,
    }
