"""Predict unlabelled targets from a labelled context, in the form the model was trained on."""

import dataclasses
from typing import Any

from metafun_jax.cli import own_code
from metafun_jax.cli.flags import require
from metafun_jax.config.options import Options, option
from metafun_jax.config.sources import OUTPUT_SUFFIXES
from metafun_jax.console import say
from metafun_jax.errors import MetaFunError
from metafun_jax.files import check_output, local_path


@dataclasses.dataclass(frozen=True)
class Predict(Options):
    """Prediction."""

    workdir: str = option("", "Run directory.")
    context: str = option("", "Labelled examples: a table, an .npz file or a folder of images.")
    target: str = option("", "What to predict, in the same form. It needs no labels.")
    output: str = option("", "Table to write: .csv, .tsv or .parquet.")
    num_iters: int | None = option(None, "Iterations T. Defaults to the run's.", at_least=0)


OPTIONS = (Predict, own_code.OwnModel)


def run(options: dict[str, Any]) -> None:
    require(options, "workdir", "context", "target", "output")
    config = Predict(**own_code.others(options))
    context, target, output = (
        local_path(getattr(config, flag), flag) for flag in ("context", "target", "output")
    )
    if output.suffix.lower() not in OUTPUT_SUFFIXES or not output.parent.is_dir():
        raise MetaFunError(
            f"--output={output} must be a .csv, .tsv or .parquet in an existing folder"
        )
    for flag, path in (("context", context), ("target", target)):
        if not path.exists():
            raise MetaFunError(f"--{flag}={path} does not exist")
    from metafun_jax.data.tables.writing import write_table
    from metafun_jax.predictor import files, load

    predictor = load(config.workdir, **own_code.imported(options))
    inputs = context, target, predictor.config.data.data
    check_output(output, lambda path: files.is_prediction(path, predictor), inputs)
    predictions = files.predict_files(predictor, context, target, config.num_iters)
    write_table(predictions, output)
    say(f"Wrote {len(predictions):,} predictions to {output}.")
