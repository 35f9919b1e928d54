"""Scores our default regressor and gpboost's mixed models on the same episodes of six tables.

    pip install gpboost
    python experiments/specialists.py tables/ --split=test --runs=runs/tables

The folder holds a CSV file for each name in `TABLES`, whose `split` column gives each whole task to
train, val or test. The result is a Markdown table, with a row for each table and method.

A specialist is a function of the inputs that all tasks share, linear or boosted trees, plus a
random level for each task. Where a table has a time, each is also tried with a Gaussian process
over time for each task. For the test split they learn from the training and validation tasks.
Validation chooses the rounds of boosting twice, as the best RMSE and log-likelihood can lie apart.
"""

import argparse
import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy.stats import norm

import metafun_jax
from metafun_jax.cli.main import plain_errors
from metafun_jax.errors import MetaFunError
from metafun_jax.predictor import Predictor


class Layout(NamedTuple):
    """The roles of a table's columns, and the size of its contexts."""

    task: str
    output: str
    shots: int
    time: str | None = None
    inputs: tuple[str, ...] = ()  # If none is named, every other column is one.


TABLES = {
    "parkinsons": Layout("subject", "total_UPDRS", 10, time="test_time"),
    "remifentanil": Layout("Subject", "conc", 5, time="Time"),
    "wages": Layout("idcode", "ln_wage", 3, time="t"),
    "radon": Layout("county", "log.radon", 3),
    "gapminder_yearly": Layout("country", "life_expectancy", 5, time="year", inputs=("year",)),
    "london_schools": Layout("school", "score", 10),
}
EPISODES = 300  # A split with fewer tasks than this uses each several times.
# What a task has besides its level: nothing, or a process with a Matern kernel of this smoothness.
PROCESSES = {"": None, ", Matern 1/2 GP": 0.5, ", Matern 3/2 GP": 1.5}
TREES = {
    "learning_rate": 0.1,
    "max_depth": 5,
    "min_data_in_leaf": 10,
    "leaves_newton_update": True,  # Without it, the size of a step depends on the output's units.
    "verbose": -1,
}
ROUNDS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)  # What validation chooses from.
PATIENCE = 3  # Boosting ends after this many of them that are best by no measure.


class Episode(NamedTuple):
    """Row numbers of one task."""

    context: Int[np.ndarray, " shots"]
    targets: Int[np.ndarray, " targets"]


class Score(NamedTuple):
    """Every target counts equally, whatever the size of its task."""

    rmse: float
    log_likelihood: float
    coverage: float

    @classmethod
    def of(
        cls,
        y: Float[np.ndarray, " targets"],
        mean: Float[np.ndarray, " targets"],
        log_density: Float[np.ndarray, " targets"],
        low: Float[np.ndarray, " targets"],
        high: Float[np.ndarray, " targets"],
    ) -> "Score":
        covered = (y >= low) & (y <= high)
        return cls(np.mean((y - mean) ** 2) ** 0.5, log_density.mean(), covered.mean())


class Table:
    """One of `TABLES`, read from a folder."""

    def __init__(self, folder: Path, name: str):
        self.name, self.path, self.layout = name, folder / f"{name}.csv", TABLES[name]
        self.frame = pd.read_csv(self.path)
        task, output, _, _, inputs = self.layout
        columns = list(inputs) or self.frame.columns.drop([task, output, "split"])
        self.x = pd.get_dummies(self.frame[columns], drop_first=True).to_numpy(float)
        self.y = self.frame[output].to_numpy(float)
        self.task = pd.factorize(self.frame[task], sort=True)[0]

    def rows(self, *splits: str) -> Bool[np.ndarray, " rows"]:
        return self.frame["split"].isin(splits).to_numpy()

    def episodes(self, split: str) -> list[Episode]:
        """The same ones at every call. A task's rows outside the context are all targets."""
        shots, chosen = self.layout.shots, self.rows(split)
        members = [np.flatnonzero(chosen & (self.task == t)) for t in np.unique(self.task[chosen])]
        members = [rows for rows in members if len(rows) > shots]
        repeats, random = max(EPISODES // len(members), 1), np.random.default_rng(0)
        orders = (random.permutation(rows) for rows in members for _ in range(repeats))
        return [Episode(*np.split(order, [shots])) for order in orders]


class Specialists:
    """gpboost's models of a table. With a `smoothness`, each task also has a process over time."""

    def __init__(self, table: Table, split: str, smoothness: float | None):
        import gpboost  # Scoring only our runs does not need it.

        self.gpboost, self.table, self.episodes = gpboost, table, table.episodes(split)
        self.known = table.rows("train", "val") if split == "test" else table.rows("train")
        self.smoothness = smoothness
        self.time = table.frame[table.layout.time].to_numpy(float) if smoothness else None

    def linear(self) -> Score:
        table, known = self.table, self.known
        # gpboost needs independent columns, and a full set of indicators is not.
        centred = table.x - table.x[known].mean(0)
        centred /= np.where((spread := centred[known].std(0)) > 0, spread, 1)
        variances, axes = np.linalg.eigh(centred[known].T @ centred[known] / known.sum())
        kept = variances > 1e-8
        design = np.c_[np.ones(len(centred)), centred @ axes[:, kept] / variances[kept] ** 0.5]
        effects = self._effects(known, table.task[known])
        effects.fit(table.y[known], design[known])
        return self._score(design @ np.ravel(effects.get_coef()), effects, self.episodes)

    def trees(self) -> Iterator[tuple[str, Score]]:
        checks, scores = self.table.episodes("val"), {}
        for rounds, shared, effects in self._boost(self.table.rows("train")):
            scores[rounds] = self._score(shared, effects, checks)
            best = {
                "RMSE": min(scores, key=lambda at: scores[at].rmse),
                "log-likelihood": max(scores, key=lambda at: scores[at].log_likelihood),
            }
            if sum(at > max(best.values()) for at in scores) == PATIENCE:
                break
        for rounds, shared, effects in self._boost(self.known):
            if measures := " and ".join(name for name, at in best.items() if at == rounds):
                yield (
                    f"best {measures} at round {rounds}",
                    self._score(shared, effects, self.episodes),
                )
            if rounds == max(best.values()):
                break

    def _boost(
        self, rows: Bool[np.ndarray, " rows"]
    ) -> Iterator[tuple[int, Float[np.ndarray, " rows"], Any]]:
        """At each of `ROUNDS`: it, the trees' value at every row, and the random effects."""
        table = self.table
        effects = self._effects(rows, table.task[rows])
        data = self.gpboost.Dataset(table.x[rows], table.y[rows], params=TREES)
        booster = self.gpboost.Booster(TREES, data, gp_model=effects)
        for rounds in range(1, ROUNDS[-1] + 1):
            booster.update()
            if rounds in ROUNDS:
                yield rounds, booster.predict(table.x, ignore_gp_model=True), effects

    def _effects(self, rows: np.ndarray, group: Int[np.ndarray, " chosen"]) -> Any:
        """The random effects of these rows, which are independent between groups."""
        if self.time is None:
            return self.gpboost.GPModel(group_data=group)
        return self.gpboost.GPModel(
            group_data=group,
            gp_coords=self.time[rows],
            cov_fct_shape=self.smoothness,
            cluster_ids=group,
        )

    def _score(
        self, shared: Float[np.ndarray, " rows"], fitted: Any, episodes: list[Episode]
    ) -> Score:
        """Each episode is a group of its own, so that it sees no context but its own."""
        context, targets = map(np.concatenate, zip(*episodes, strict=True))
        numbers = np.arange(len(episodes))
        asking = numbers.repeat([len(episode.targets) for episode in episodes])
        where = {"group_data_pred": asking}
        if self.time is not None:
            where |= {"gp_coords_pred": self.time[targets], "cluster_ids_pred": asking}
        posterior = self._effects(context, numbers.repeat(self.table.layout.shots)).predict(
            y=(self.table.y - shared)[context],
            cov_pars=np.ravel(fitted.get_cov_pars()),
            predict_var=True,
            **where,
        )
        y, mean = self.table.y[targets], shared[targets] + posterior["mu"]
        normal = norm(mean, posterior["var"] ** 0.5)
        return Score.of(y, mean, normal.logpdf(y), *normal.interval(0.9))


def specialists(table: Table, split: str) -> Iterator[tuple[str, Score]]:
    for process, smoothness in PROCESSES.items():
        if table.layout.time or smoothness is None:
            models = Specialists(table, split, smoothness)
            yield f"Linear mixed model{process}", models.linear()
            for choice, score in models.trees():
                yield f"Boosted trees{process} ({choice})", score


def trained(table: Table, workdir: Path, **flags: Any) -> Predictor:
    """Training resumes a run that was stopped, and leaves a finished one as it is."""
    task, output, _, _, inputs = table.layout
    flags |= {"task_column": task, "y_columns": output, "split_column": "split"}
    if inputs:
        flags["x_columns"] = ",".join(inputs)
    metafun_jax.train(metafun_jax.configure(workdir=str(workdir), data=str(table.path), **flags))
    return metafun_jax.load(workdir)


def score_run(
    table: Table, split: str, predictor: Predictor, num_iters: int | None = None
) -> Score:
    parts = []
    for context, targets in table.episodes(split):
        known, asked, y = table.frame.iloc[context], table.frame.iloc[targets], table.y[targets]
        result: Any = predictor.predict(known, table.y[context], asked, num_iters)
        low, high = (result.quantile(q)[:, 0] for q in (0.05, 0.95))
        parts.append((y, result.mean[:, 0], result.log_prob(y[:, None]), low, high))
    return Score.of(*map(np.concatenate, zip(*parts, strict=True)))


def ours(table: Table, split: str, runs: Path, ablation: bool) -> Iterator[tuple[str, Score]]:
    predictor = trained(table, runs / table.name)
    yield "MetaFun", score_run(table, split, predictor)
    if ablation:
        for num_iters in (0, 1, 2):
            yield f"MetaFun, T = {num_iters}", score_run(table, split, predictor, num_iters)
        process = trained(table, runs / f"{table.name}-process", model="process")
        yield "The process alone", score_run(table, split, process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="Where the CSV files are.")
    parser.add_argument("names", nargs="*", choices=list(TABLES), help="By default, all six.")
    parser.add_argument("--split", choices=("val", "test"), default="val")
    parser.add_argument("--runs", type=Path, help="Also score our runs, which are trained here.")
    parser.add_argument("--only", choices=("specialists", "ours"))
    parser.add_argument(
        "--ablation",
        action="store_true",
        help="Also score our run after 0, 1 and 2 iterations, and a run with --model=process.",
    )
    options = parser.parse_intermixed_args()
    with_ours = options.runs is not None and options.only != "specialists"
    if not with_ours and (options.only == "ours" or options.ablation):
        parser.error("--only=ours and --ablation score our runs, and need --runs")
    if options.only != "ours" and importlib.util.find_spec("gpboost") is None:
        raise MetaFunError("the specialists need gpboost; install it, or pass --only=ours")
    tables = [Table(options.folder, name) for name in options.names or TABLES]

    print("| Table | Method | RMSE | Log-likelihood | 90% coverage |\n|---|---|---|---|---|")
    for table in tables:
        results = itertools.chain(
            specialists(table, options.split) if options.only != "ours" else (),
            ours(table, options.split, options.runs, options.ablation) if with_ours else (),
        )
        for method, (rmse, log_likelihood, coverage) in results:
            figures = f"{rmse:#.4g} | {log_likelihood:.3f} | {coverage:.1%}"
            print(f"| {table.name} | {method} | {figures} |", flush=True)


if __name__ == "__main__":
    with plain_errors():
        main()
