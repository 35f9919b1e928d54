"""Everything that comes before the first step: the data, the record and the starting weights."""

import dataclasses

import jax
import numpy as np
from flax import nnx

from metafun_jax.config import Config
from metafun_jax.data import sharding
from metafun_jax.data.custom import EpisodeFunction
from metafun_jax.data.dataset import Dataset
from metafun_jax.data.profile import Profile, has_few_values
from metafun_jax.data.sources import load_dataset
from metafun_jax.data.splits import in_split
from metafun_jax.errors import MetaFunError
from metafun_jax.models.structure import Structure, weights_of
from metafun_jax.runs import seen
from metafun_jax.runs.build import ModelFactory, build_model
from metafun_jax.runs.checkpoints import Arrays
from metafun_jax.runs.directory import Record, existing_record
from metafun_jax.runs.trained import check_weights, read_weights


def read_data(
    config: Config, factory: ModelFactory | None, episode_fn: EpisodeFunction | None
) -> tuple[Record, Dataset]:
    """The run's record and its data, once it is sure that no other run would be overwritten."""
    existing, spec, custom_model = existing_record(config.workdir), None, factory is not None
    if existing is not None:
        existing.check_resumes(config, custom_model)
        spec = dataclasses.replace(existing.spec, seen=seen.inherited(existing))
    elif config.training.init_from:
        source = Record.read(config.training.init_from)
        spec = dataclasses.replace(source.spec, seen=seen.of_source(config))
    dataset = load_dataset(config.data, spec, episode_fn)
    if config.task == "regression":
        dataset = _for_likelihood(dataset, config, factory, trained=spec is not None)
        if spec is None and not config.data.order_column:
            dataset, config = _profiled(dataset, config)
    record = Record(config, dataset.spec, dataset.fingerprint, custom_model)
    if existing is not None and existing.fingerprint != record.fingerprint:
        raise MetaFunError(
            f"{config.workdir} was trained on other data: {existing.config.data.data} with "
            f"fingerprint {existing.fingerprint}, now {config.data.data} with "
            f"{record.fingerprint}; choose another --workdir, and --init_from to go on from it"
        )
    return record, dataset


def _profiled(dataset: Dataset, config: Config) -> tuple[Dataset, Config]:
    """Adds the profile of a table's training rows, and suits a default likelihood to them."""
    spec, rows = dataset.spec, dataset.rows
    if not (rows and spec.x_scaling and spec.y_scaling):
        return dataset, config
    x, y, task, _ = rows.take(in_split(rows.split, "train", config.data))
    profile = Profile.fit(x, y, task, spec.x_scaling, spec.y_scaling).to_json()
    dataset = dataclasses.replace(dataset, spec=dataclasses.replace(spec, profile=profile))
    # Student's t would settle on the commonest value, and not on the mean.
    by_default = config.defaults.get("loss") == config.options().get("loss") == "student_t"
    if by_default and any(map(has_few_values, y.T)):
        config = config.with_defaults({"loss": "gaussian"})
    return dataset, config


def _for_likelihood(
    dataset: Dataset, config: Config, factory: ModelFactory | None, trained: bool
) -> Dataset:
    """The data in the units that the model's likelihood needs, once it supports every output."""
    spec = dataset.spec
    likelihood = nnx.eval_shape(lambda: build_model(config, spec, factory)).likelihood
    raw = likelihood.__name__ if likelihood and not likelihood.may_standardize else None
    # Weights of the same shapes can mean something else, such as log(mean) in place of the mean.
    if trained and raw != spec.raw_likelihood:
        before, now = (name or "real-valued" for name in (spec.raw_likelihood, raw))
        raise MetaFunError(
            f"the weights to go on from are for a {before} likelihood, and this model's is {now}; "
            "use the same one, or train in a new --workdir without --init_from"
        )
    if raw:
        unscaled = dataclasses.replace(spec, y_scaling=None, raw_likelihood=raw)
        dataset = dataclasses.replace(dataset, spec=unscaled)
    if likelihood:
        dataset.check_outputs(likelihood, "train", config.data)
    return dataset


def starting_weights(
    record: Record, dataset: Dataset, structure: Structure, factory: ModelFactory | None
) -> Arrays:
    if source := record.config.training.init_from:
        weights, _ = read_weights(Record.read(source), "best")
        check_weights(structure, weights, f"the weights of --init_from={source}")
        return weights | {name: np.ones((), np.float32) for name in structure.dials}
    # One compiled program is faster than initialising array by array.
    weights = jax.jit(
        lambda: weights_of(build_model(record.config, record.spec, factory)),
        compiler_options={"xla_backend_optimization_level": 0},  # It runs only once.
    )()
    model = structure(weights)
    if dataset.rows and record.spec.task == "classification" and dataset.rows.x.ndim == 2:
        rows = dataset.rows.training()
        model.fit_statistics(rows.x, np.unique(rows.group, return_inverse=True)[1])
    return sharding.fetch(weights_of(model))
