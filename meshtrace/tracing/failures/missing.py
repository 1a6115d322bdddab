"""Errors which say that this machine lacks something of the job's: a package or a model."""

import linecache
import re
import traceback
from collections.abc import Sequence

from meshtrace._torch.frames import is_user_file
from meshtrace.machine.packages.descriptions import SENDS_PAST_TORCH, how_to_describe

_GPU_PACKAGES = re.compile(
    r"flash_attn\w*|apex|amp_C|transformer_engine\w*|deep_gemm|xformers|cupy|cuda|cutlass|nvidia"
    rf"|mamba_ssm|causal_conv1d|flashinfer|grouped_gemm|fbgemm_gpu|\w+_cuda|{SENDS_PAST_TORCH.pattern}"
)
_GPU_LIBRARY = re.compile(r"lib(cu|nccl|nv|c10_cuda|torch_cuda)\w*\.so")
_ONLY_A_CONFIG = (
    "A folder with only its config.json will do in its place, since a trace needs no weights."
)
_OF_THE_HUB = {
    "GatedRepoError": "is gated. Ask for access on its page, and set HF_TOKEN.",
    "RepositoryNotFoundError": "is not on the hub, or is private. Check its name, or set HF_TOKEN.",
    "RevisionNotFoundError": "has no such revision on the hub.",
    "LocalEntryNotFoundError": "is not in the cache, and the hub has not given it out.",
}
_DATA_SET = re.compile(
    r"Couldn't find '(\S+)' on the Hugging Face Hub|Dataset '(\S+)' (?:doesn't exist|is a gated)"
)
_REPOSITORY = re.compile(
    r"(?:/api/\w+|https?://[^/\s]+)/([\w.-]+(?:/[\w.-]+)??)/(?:resolve|revision|tree)/"
)


def what_is_missing(errors: Sequence[BaseException], source: str | None) -> str | None:
    """Return our message for an exception and its causes, if it is about such a thing."""
    where = f" at {source}" if source else ""
    if found := _DATA_SET.search(" ".join(map(str, errors))):
        return (
            f"the script loads the data set {found[1] or found[2]}{where}, which the hub has not "
            "given out. Check its name and HF_TOKEN, or point the script at a small sample."
        )
    for error in reversed(errors):
        if (problem := _OF_THE_HUB.get(type(error).__name__)) and "hub" in type(error).__module__:
            found = _REPOSITORY.search(" ".join(map(str, errors)))
            name = found[1] if found else "a model"
            return f"the script loads {name}{where}, which {problem} {_ONLY_A_CONFIG}"
    for error in errors:
        if not isinstance(error, ImportError | OSError):
            continue
        module, library = getattr(error, "name", None) or "", _GPU_LIBRARY.search(str(error))
        if library or _GPU_PACKAGES.fullmatch(module.partition(".")[0]):
            module = module and (_imported_by(error) or module)
            what = module or (library and library[0])
            lack = f"the script needs {what}{where}, which works only with CUDA."
            return (
                f"{lack} {how_to_describe(module, _functions_used(error, module))}"
                if module
                else lack
            )
    return None


def _importer(error: BaseException) -> traceback.FrameSummary:
    stack = traceback.extract_tb(error.__traceback__)
    own = [each for each in stack if is_user_file(each.filename)]
    return own[-1] if own else traceback.FrameSummary("", 0, "", line="")


def _imported_by(error: BaseException) -> str | None:
    """Return a module's whole name. The error has only the first part that is missing."""
    found = re.match(r"(?:from|import) ([\w.]+)", _importer(error).line or "")
    return found[1] if found and found[1].startswith(getattr(error, "name", "")) else None


def _functions_used(error: BaseException, module: str) -> list[str]:
    """Return the names that the importing file takes from a module."""
    frame = _importer(error)
    line, text = frame.line or "", "".join(linecache.getlines(frame.filename))
    if imported := re.match(r"from \S+ import \(?(.*)", line):
        return re.findall(r"(?:^|,)\s*(\w+)", imported[1])
    alias = re.search(r"\bas (\w+)", line)
    return list(
        dict.fromkeys(re.findall(rf"\b{re.escape(alias[1] if alias else module)}\.(\w+)\(", text))
    )
