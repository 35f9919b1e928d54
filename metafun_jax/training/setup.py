"""Everything that comes before the first step: the data, the record and the starting weights."""

import dataclasses

import jax

from metafun_jax.config import Config
from metafun_jax.data import sharding
from metafun_jax.data.custom import EpisodeFunction
from metafun_jax.data.dataset import Dataset
from metafun_jax.data.sources import load_dataset
from metafun_jax.errors import MetaFunError
from metafun_jax.models.structure import Structure, weights_of
from metafun_jax.runs import seen
from metafun_jax.runs.build import ModelFactory, build_model
from metafun_jax.runs.checkpoints import Arrays
from metafun_jax.runs.directory import Record, existing_record
from metafun_jax.runs.trained import check_weights, read_weights


def read_data(
    config: Config, custom_model: bool, episode_fn: EpisodeFunction | None
) -> tuple[Record, Dataset]:
    """The run's record and its data, once it is sure that no other run would be overwritten."""
    existing, spec = existing_record(config.workdir), None
    if existing is not None:
        existing.check_resumes(config, custom_model)
        spec = dataclasses.replace(existing.spec, seen=seen.inherited(existing))
    elif config.training.init_from:
        source = Record.read(config.training.init_from)
        spec = dataclasses.replace(source.spec, seen=seen.of_source(config))
    dataset = load_dataset(config.data, spec, episode_fn)
    record = Record(config, dataset.spec, dataset.fingerprint, custom_model)
    if existing is not None and existing.fingerprint != record.fingerprint:
        raise MetaFunError(
            f"{config.workdir} was trained on other data: {existing.config.data.data} with "
            f"fingerprint {existing.fingerprint}, now {config.data.data} with "
            f"{record.fingerprint}; choose another --workdir, and --init_from to go on from it"
        )
    return record, dataset


def starting_weights(
    record: Record, dataset: Dataset, structure: Structure, factory: ModelFactory | None
) -> Arrays:
    if source := record.config.training.init_from:
        weights, _ = read_weights(Record.read(source), "best")
        check_weights(structure, weights, f"the weights of --init_from={source}")
        return weights
    # One compiled program is faster than initialising array by array.
    weights = jax.jit(lambda: weights_of(build_model(record.config, record.spec, factory)))()
    model = structure(weights)
    if dataset.training_rows is not None:
        model.fit_statistics(*dataset.training_rows())
    return sharding.fetch(weights_of(model))
