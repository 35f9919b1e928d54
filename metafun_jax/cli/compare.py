"""Train several models over several seeds, and score all on the same episodes."""

from collections.abc import Sequence
from typing import Any

from metafun_jax.cli import flags, own_code
from metafun_jax.config.models import MODELS
from metafun_jax.config.options import select
from metafun_jax.config.resolve import TRAIN_OPTIONS
from metafun_jax.config.studies import CompareConfig
from metafun_jax.errors import MetaFunError
from metafun_jax.files import local_path

OPTIONS = (CompareConfig, *TRAIN_OPTIONS, own_code.OwnModel, own_code.OwnEpisodes)


def run(options: dict[str, Any]) -> None:
    flags.require(options, "workdir")
    options["models"] = read_entries(select(CompareConfig, options).models)
    from metafun_jax.studies.compare import compare

    print(compare(**own_code.resolved(options)).text)


def read_entries(models: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Each entry's options. A flag file's entry is named after the file."""
    entries: dict[str, dict[str, Any]] = {}
    for model in models:
        path = local_path(model, "models")
        if path.stem in entries:
            raise MetaFunError(f"--models has two entries named {path.stem!r}; rename or drop one")
        if model in MODELS:
            entries[model] = {"model": model}
        elif path.is_file():
            own = flags.parse((*TRAIN_OPTIONS, own_code.OwnModel), [f"--flagfile={path}"])
            entries[path.stem] = own_code.resolved(own)
        else:
            known = ", ".join(MODELS)
            raise MetaFunError(f"{model!r} in --models is neither a flag file nor one of {known}")
    return entries
