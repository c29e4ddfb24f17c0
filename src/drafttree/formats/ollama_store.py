"""Ollama's store on this machine, which is only ever read.

A store's folder holds:

    manifests/HOST/NAMESPACE/MODEL/TAG   JSON that lists a model's layers, each by its kind and digest
    blobs/sha256-HEX                     a layer: the GGUF file, its parameters, its system message and so on
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from drafttree.errors import DamagedFile, DrafttreeError
from drafttree.formats.checkpoint import read_json

PREFIX = "ollama:"
HOST, NAMESPACE, TAG = "registry.ollama.ai", "library", "latest"  # For the parts that a name leaves out.
SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")

NAME = re.compile(
    r"(?:(?:(?:\w+://)?(?P<host>\w[\w.:-]*)/)?(?P<namespace>\w[\w-]*)/)?(?P<model>\w[\w.-]*)(?::(?P<tag>\w[\w.-]*))?"
)
DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
LAYER_PREFIX = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaModel:
    name: str  # As `ollama list` shows it.
    layers: dict[str, Path]  # Blobs by their kind, such as "model" or "params". The manifest's own config is "config".

    @property
    def remedy(self) -> str:
        return f"run `ollama pull {self.name}` or create it again"

    def blob(self, kind: str) -> Path:
        path = self.layers[kind]
        if not os.path.isfile(path):
            raise DrafttreeError(f"{PREFIX}{self.name} lacks its {kind} layer, {path}; {self.remedy}.")
        return path


def is_ollama_name(name: str) -> bool:
    return name.lower().startswith(PREFIX)


def stores() -> list[Path]:
    """The folders that may hold a store, in the order that they are searched."""
    if chosen := os.environ.get("OLLAMA_MODELS"):
        return [Path(os.path.expanduser(chosen))]
    return [Path(os.path.expanduser("~/.ollama/models")), SERVICE_STORE]


def _short_name(host: str, namespace: str, model: str, tag: str) -> str:
    if host.lower() != HOST:
        return f"{host}/{namespace}/{model}:{tag}"
    return f"{model}:{tag}" if namespace.lower() == NAMESPACE else f"{namespace}/{model}:{tag}"


def _manifests(store: Path) -> list[Path]:
    if not os.path.isdir(store / "manifests"):  # Unlike Path's method, this accepts a folder that we may not enter.
        return []
    return sorted(filter(os.path.isfile, store.glob("manifests/*/*/*/[!.]*")))


def list_models() -> dict[str, Path]:
    """The manifest of each model on this machine, by the name that `ollama list` shows."""
    return {_short_name(*path.parts[-4:]): path for store in reversed(stores()) for path in _manifests(store)}


def _is_locked(store: Path) -> bool:
    try:
        os.listdir(store / "manifests")
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _not_found(name: str, models: list[str]) -> DrafttreeError:
    problem = f"Ollama has no model {name} in {' or '.join(map(str, stores()))}"
    if locked := [store for store in stores() if _is_locked(store)]:
        remedy = f"{locked[0]} cannot be read, so join the group that owns it"
    else:
        remedy = f"run `ollama pull {name}`, or set OLLAMA_MODELS to the folder of its store"
    return DrafttreeError(f"{problem}; {remedy}." + (f" It has: {', '.join(sorted(models))}." if models else ""))


def read_manifest(name: str, path: Path) -> OllamaModel:
    model = OllamaModel(name, {})
    try:
        manifest = read_json(path)
        entries = [(layer["mediaType"].removeprefix(LAYER_PREFIX), layer) for layer in manifest["layers"] or ()]
        if (config := manifest.get("config")) and config["digest"]:
            entries.append(("config", config))
        for kind, layer in entries:
            if not (digest := DIGEST.fullmatch(layer["digest"])):
                raise ValueError(layer["digest"])
            model.layers[kind] = path.parents[4] / "blobs" / f"sha256-{digest[1]}"
    except DamagedFile as damage:
        raise DrafttreeError(f"{damage.problem}; {model.remedy}.") from damage
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DrafttreeError(f"The manifest {path} has no valid list of layers; {model.remedy}.") from error
    return model


def find_model(name: str) -> OllamaModel:
    """The model for "ollama:[HOST/][NAMESPACE/]MODEL[:TAG]", in any case."""
    parts = NAME.fullmatch(name[len(PREFIX) :])
    if not parts:
        raise DrafttreeError(f"{name!r} is not a name of Ollama's; give one from `ollama list`, as in ollama:qwen3:4b.")
    wanted = _short_name(parts["host"] or HOST, parts["namespace"] or NAMESPACE, parts["model"], parts["tag"] or TAG)
    models = list_models()
    found = wanted if wanted in models else next((each for each in models if each.lower() == wanted.lower()), None)
    if found is None:
        raise _not_found(wanted, list(models))
    return read_manifest(found, models[found])


def hub_style(name: str) -> str:
    """An Ollama name as the hub would spell it: ollama:llama3.2:3b is llama-3.2-3b-instruct. Others are unchanged."""
    if not is_ollama_name(name):
        return name
    spelled = re.sub(r"^llama(?=\d)", "llama-", name[len(PREFIX) :].lower()).replace(":", "-")
    is_plain = "/" in spelled or re.search("-(base|text|instruct)", spelled)  # Ollama's library marks base models.
    return spelled if is_plain else f"{spelled}-instruct"
