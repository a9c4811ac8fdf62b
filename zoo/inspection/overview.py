"""All that there is to see of a trained model: as text, as pictures, or as one HTML file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from zoo.callbacks import Change
from zoo.checkpoints import Checkpoint
from zoo.datamodules import DataReport, Raw, TableDataModule, TabularDataModule, as_labels, as_raw, take
from zoo.importances import made_up_values
from zoo.inspection import wording
from zoo.inspection.explanations.effects import Effect, effect
from zoo.inspection.explanations.importances import feature_importances
from zoo.inspection.fitted import Fitted, module_of
from zoo.inspection.risk import risk_class, watched_class
from zoo.inspection.rules import WIDTH, rules
from zoo.inspection.scores import Calibration, calibration, measured, written
from zoo.inspection.structure import structure
from zoo.models.base import TabularModule, schema_of
from zoo.models.soft_tree import SoftDecisionTree
from zoo.models.soft_tree.hard_tree import HardTree, score
from zoo.options import one_of
from zoo.output import spare_inputs, whole_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Picture = Literal["tree", "history", "regions"]

_SAMPLE_ROWS = 2048
_LISTED_COLUMNS = 20
_EFFECTS = 6


class Overview:
    """A model beside the data that it was trained on. `str()` gives what `zoo show` prints.

    It raises no `DataWarning`, since the fit has reported on these rows.

    Args:
        model: Any of the zoo's models or estimators, trained.
        data: The DataModule of the fit. Without it there are no row counts.
        history: The callbacks' changes, to list, and to mark in the picture of the growth. An estimator has its own.
        held_out: `(X, y)` to score on, in place of the DataModule's test rows.

    Attributes:
        tree: A soft tree's hard form, or None for another model.

    Example:
        >>> from zoo import GALNetwork
        >>> from zoo.datamodules import IrisDataModule
        >>> from zoo.fitting import fit_quietly
        >>> model, data = GALNetwork(initial_hidden=4), IrisDataModule()
        >>> fit_quietly(model, data, seed=0, max_epochs=3)
        >>> overview = Overview(model, data)
        >>> overview.title
        'GALNetwork with 4 units, predicting ...'
        >>> overview.scores["accuracy"] > 0.8
        True
    """

    def __init__(
        self,
        model: Fitted,
        data: TabularDataModule | None = None,
        history: Sequence[Change] = (),
        *,
        held_out: tuple[Any, Any] | None = None,
    ) -> None:
        if not isinstance(data, TabularDataModule | None):
            raise TypeError(
                f"data is a DataModule, not a {type(data).__name__}. Give rows as held_out=(X, y)."
            )
        self.model, self.data, self.history = module_of(model), data, history
        # What an estimator noted of its training rows.
        self._noted_shares: list[float] = []
        self._noted_summary = ""
        if not isinstance(model, TabularModule):
            self.history, self._noted_summary = history or model.history_, model.data_summary_
            self._noted_shares = model.feature_importances_.tolist()
        self._given = None if held_out is None else _labelled_rows(*held_out)
        model = self.model
        self.schema = schema_of(model)
        self.tree: HardTree | None = model.to_hard_tree() if isinstance(model, SoftDecisionTree) else None
        self._why_no_data = "No data was given: name some rows as held_out=(X, y)."
        self._inputs: list[object] = [getattr(data, name, None) for name in ("path", "val_path", "test_path")]
        if data is not None:
            data.use_schema(self.schema)
            data.setup()

    @classmethod
    def load(cls, path: str | os.PathLike[str], data_path: str | os.PathLike[str] | None = None) -> Self:
        """From a checkpoint, with its data if that is still as it was. `data_path` is for a file that has moved."""
        checkpoint = Checkpoint(path)
        model, history = checkpoint.model, checkpoint.history
        if data_path is not None and not checkpoint.was_trained_on(data_path):
            raise ValueError(
                f"{data_path} is not the file that {path} was trained on. `zoo test` scores others."
            )
        try:
            data = training_data(checkpoint, data_path)
            if (schema := model.schema) and schema.target.classes and not schema.target.shares:
                # An older checkpoint does not say which class is rare.
                model.schema = replace(
                    schema, target=schema.target.with_shares(data.source.labels[data.indices["train"]])
                )
            overview = cls(model, data, history)
        except (ValueError, OSError) as error:
            overview = cls(model, None, history)
            overview._why_no_data = f"{error}"
        overview._noted_shares, overview._noted_summary = checkpoint.findings
        overview._inputs += [data_path, *checkpoint.files]
        return overview

    @property
    def title(self) -> str:
        size = wording.counted(self.model.size, self.model.size_unit)
        return f"{type(self.model).__name__} with {size}, predicting {wording.name(self.schema.target.name)}"

    @property
    def notes(self) -> list[str]:
        """What is lacking, and why."""
        if self.data is None and self._given is None:
            guessed = "effects" if self._noted_shares else "importances and effects"
            reason = wording.one_line(self._why_no_data)
            return [f"Row counts and scores are lacking, and {guessed} rest on made-up rows. {reason}"]
        return [] if self._held_out else ["Scores are lacking: no rows were held out."]

    @cached_property
    def tallies(self) -> NDArray[np.intp] | None:
        """The training rows of each class in each of the hard tree's leaves; (leaves, 1) for regression."""
        return self._tally(None)

    @cached_property
    def weights(self) -> NDArray[np.float64] | None:
        """The same rows' summed weights, if training weighted its rows or classes."""
        weight = None if self.data is None else self.data.train_rows.weight
        return None if weight is None else self._tally(weight.numpy())

    def sample(self, split: Literal["train", "held out"]) -> tuple[Raw, NDArray[Any]] | None:
        """Some raw rows and their labels, if there are any."""
        rng, name = np.random.default_rng(0), "train" if split == "train" else self._held_out_split
        if split == "held out" and self._given:
            rows = rng.permutation(len(self._given[1]))[:_SAMPLE_ROWS]
            return take(self._given[0], rows), self._given[1][rows]
        if self.data is None or name is None:
            return None
        rows = np.sort(rng.permutation(self.data.indices[name])[:_SAMPLE_ROWS])
        return self.data.source.table.take(rows), self.data.source.labels[rows]

    @cached_property
    def _some_rows(self) -> tuple[Raw, NDArray[Any]] | None:
        return self.sample("train") or self.sample("held out")

    @cached_property
    def importances(self) -> dict[str, float]:
        """The columns that matter, the most important first."""
        if self.data is None and self._noted_shares:
            shares = dict(zip(self.schema.encoder.input_names, self._noted_shares, strict=True))
        else:
            sample = self._some_rows
            shares = feature_importances(self.model, sample and sample[0], DataReport())
        return {name: shares[name] for name in sorted(shares, key=lambda name: -shares[name]) if shares[name]}

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """In which direction each of the most important columns moves the answer."""
        encoder, sample = self.schema.encoder, self._some_rows
        values = encoder.values(sample[0], DataReport()) if sample else made_up_values(encoder, _SAMPLE_ROWS)
        values = values[np.random.default_rng(0).permutation(len(values))]
        return {name: effect(self.model, values, name) for name in [*self.importances][:_EFFECTS]}

    @cached_property
    def answers(self) -> tuple[Tensor, Tensor] | None:
        """For the held-out rows, the probabilities or standardised numbers (rows, outputs), and the encoded truth."""
        if self._held_out is None:
            return None
        outputs = self.model.outputs_for_raw(self._held_out[0], self.schema.encoder, DataReport())
        return self.model.task.mean(outputs), self.schema.target.encode(self._held_out[1])

    @cached_property
    def comparison(self) -> dict[str, tuple[float, float]]:
        """Each measure on the held-out rows: for the model, and for the `baseline`."""
        if self.answers is None:
            return {}
        (expected, y), target = self.answers, self.schema.target
        task = self.model.task
        if target.classes:
            known = y if self.data is None else self.data.train_rows.y
            usual = torch.tensor(
                target.shares or known.bincount(minlength=target.n_outputs).div(len(known)).tolist()
            )
        else:
            usual = self._best_number
        ours, base = measured(task, target, expected, y), measured(task, target, usual.expand_as(expected), y)
        return {name: (value, base[name]) for name, value in ours.items()}

    @property
    def baseline(self) -> str:
        """What the model is compared with, and how it decides."""
        target = self.schema.target
        if not target.classes:
            task, usual = self.model.task, wording.rounded(target.decode(self._best_number)[0])
            return f"The baseline predicts the training {task.statistic}, {usual}, for every row."
        text = "The baseline gives every row each class's usual share."
        if (at := risk_class(target)) is None or self.answers is None:
            return text
        name, share = (
            wording.name(target.classes[at]),
            wording.percent(float((self.answers[1] == at).float().mean())),
        )
        threshold = wording.percent(0.5 if target.threshold is None else target.threshold)
        return f"{text} {share} of these rows are {name}, which is predicted from a risk of {threshold} up."

    @cached_property
    def calibration(self) -> Calibration | None:
        """How often the held-out rows bore out a probability: of one of two classes, or of the likeliest of more."""
        if self.answers is None or not self.schema.target.classes:
            return None
        expected, y = self.answers
        return calibration(y.numpy(), expected.double().numpy(), watched_class(self.schema.target))

    @property
    def data_summary(self) -> list[str]:
        """What the fit made of its rows and columns."""
        lines = self.data.summary() if self.data is not None else self._noted_summary.splitlines()
        return [*map(wording.one_line, lines)]

    @cached_property
    def scores(self) -> dict[str, float]:
        """On the held-out rows: accuracy or R², and for a soft tree its hard form's, and their agreement."""
        if self._held_out is None:
            return {}
        (rows, labels), target = self._held_out, self.schema.target
        name = "accuracy" if target.classes else "R²"
        if self.tree is None:
            return {name: score(target, labels, self._predictions)}
        followed = self.tree.answers[self.tree.apply(rows, DataReport())]
        return {
            f"soft tree {name}": score(target, labels, self._predictions),
            f"hard tree {name}": score(target, labels, followed),
            "agreement" if target.classes else "agreement (R²)": score(target, self._predictions, followed),
        }

    @property
    def scored_on(self) -> str:
        kind = "held-out" if self._given else "test" if self._held_out_split == "test" else "validation"
        return wording.counted(len(self._predictions), f"{kind} rows")

    @cached_property
    def confusion(self) -> NDArray[np.intp] | None:
        """The held-out rows by true class and by the model's prediction."""
        target = self.schema.target
        if self._held_out is None or not target.classes:
            return None
        counts = np.zeros((target.n_outputs, target.n_outputs), np.intp)
        np.add.at(
            counts, (target.encode(self._held_out[1]).numpy(), target.encode(self._predictions).numpy()), 1
        )
        return counts

    def description(self) -> str:
        """A soft tree's rules, or another model's structure."""
        return rules(self.tree, self.tallies, self.weights) if self.tree else "\n".join(structure(self.model))

    def changes(self) -> list[str]:
        """Each change of the architecture, with its reason."""
        return [wording.one_line(str(change)) for change in self.history]

    def __str__(self) -> str:
        listed = [
            f"  {share:6.1%}  {wording.name(name)}"
            + (f": {self.effects[name]}" if name in self.effects else "")
            for name, share in self.importances.items()
        ]
        if rest := [*self.importances.values()][_LISTED_COLUMNS:]:
            listed[_LISTED_COLUMNS:] = [f"  {sum(rest):6.1%}  {wording.counted(len(rest), 'others')}"]
        sections = [
            self.title,
            self.description(),
            *(["\n".join(self._score_lines())] if self.scores else []),
            "\n".join(["Importance by column:", *(listed or ["  no column matters"])]),
            *(["\n  ".join(["Changes:", *self.changes()])] if self.history else []),
            *self.notes,
        ]
        return "\n\n".join(sections)

    def figure(self, picture: Picture | None = None, columns: Sequence[str] | None = None) -> "Figure":
        """A matplotlib figure. By default a soft tree's diagram, or another model's history.

        Args:
            columns: The two axes of "regions". By default, the most important columns.
        """
        from zoo.inspection.plots import charts, tree_diagram

        picture = picture or ("regions" if columns else "tree" if self.tree else "history")
        if one_of("picture", picture, ("tree", "history", "regions")) == "regions":
            names = [*self.importances, *(column.name for column in self.schema.encoder.columns)]
            return charts.regions(self.model, columns or [*dict.fromkeys(names)][:2], self._some_rows)
        if columns:
            raise ValueError(
                f"Columns choose the axes of the regions, and the {picture} has no use for them."
            )
        if picture == "history":
            return charts.history(self.model, self.history)
        if self.tree is None:
            raise ValueError(f"A {type(self.model).__name__} has no tree diagram: try history or regions.")
        return tree_diagram.draw(self.tree, self.tallies, self.weights)

    def save(
        self,
        path: str | os.PathLike[str],
        picture: Picture | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        """Writes the report as .html, one picture as .png or .svg, or the text as .txt, but over no input."""
        from zoo.inspection.plots.style import render

        spare_inputs(path, self._inputs)
        suffix = one_of("The file's suffix", Path(path).suffix.lower(), (".html", ".png", ".svg", ".txt"))
        if suffix in (".png", ".svg"):
            content = render(self.figure(picture, columns), suffix[1:])
        elif picture:
            raise ValueError(f"One picture goes in a .png or .svg file, not in {Path(path).name}.")
        else:
            content = (self._html(columns) if suffix == ".html" else f"{self}\n").encode()
        with whole_file(path) as partial:
            partial.write_bytes(content)

    @property
    def _best_number(self) -> Tensor:
        """The standardised constant (1,) with the least loss on the training rows."""
        target = self.schema.target
        return self.model.task.best_constant(target.encode([target.mean]), torch.ones(1))

    def _score_lines(self) -> list[str]:
        lines = [self._headline, f"{'model':>32}{'baseline':>10}"]
        for name, pair in self.comparison.items():
            lines.append(f"  {name:<20}" + "".join(f"{written(name, value):>10}" for value in pair))
        return [*lines, *wording.wrap(self.baseline.split(" "), WIDTH, "  ")]

    @property
    def _headline(self) -> str:
        return f"On {self.scored_on}: " + ", ".join(
            f"{name} {value:.3f}" for name, value in self.scores.items()
        )

    def _html(self, columns: Sequence[str] | None) -> str:
        from zoo.inspection.plots import fit_charts
        from zoo.inspection.plots import html_page as html

        sections, target = {}, self.schema.target
        if self.answers:
            sections[f"Scores on {self.scored_on}"] = html.scores(self.comparison) + html.note(self.baseline)
        sections["What matters"] = html.bars(self.importances, self.effects) + html.panels(
            fit_charts.effects([*self.effects.values()]),
            "The mean answer with one column set to each value in turn. It shows what the model does, not a cause.",
        )
        if self.calibration and self.answers and self.confusion is not None:
            sections["Calibration"] = html.panels(
                fit_charts.of_classes(target, self.calibration, *self.answers),
                "Rows in tenths by probability, with 95% intervals. On the diagonal, a probability means what it says.",
            )
            sections["Confusion matrix"] = html.confusion(self.confusion, target.classes or [])
        elif self.answers:
            sections["Residuals"] = html.panels(
                fit_charts.of_numbers(target, *self.answers),
                "A row above the dashed line was predicted too low.",
            )
        if self.model.curve:
            changes = html.folded(wording.counted(len(self.history), "changes"), self.changes(), always=True)
            sections["Growth"] = html.image(self.figure("history"), "Loss and size by epoch") + changes
        lines = self.description().split("\n")
        description = html.folded(wording.counted(len(lines), "lines"), lines)
        if self.tree:
            sections["Tree"] = html.image(self.figure("tree"), "The tree as a diagram", scrolls=True)
            description += html.note(self._headline) if self.scores else ""
        sections["Rules" if self.tree else "Structure"] = description
        if columns or len(self.schema.encoder.columns) > 1:
            regions = self.figure("regions", columns)
            sections["Decision regions"] = html.image(regions, "The answer over two columns")
        if summary := self.data_summary:
            sections["Data"] = "".join(map(html.note, summary))
        return html.page(self.title, self.notes, sections)

    def _tally(self, weights: NDArray[Any] | None) -> NDArray[Any] | None:
        if self.tree is None or self.data is None:
            return None
        sums = np.zeros(self.tree.leaves.shape, np.intp if weights is None else float)
        classes = self.data.train_rows.y.numpy() if self.schema.target.classes else np.zeros(1, np.intp)
        np.add.at(sums, (self._training_leaves, classes), 1 if weights is None else weights)
        return sums

    @cached_property
    def _training_leaves(self) -> NDArray[np.intp]:
        assert self.tree and self.data
        leaves = np.concatenate(
            [self.tree.apply(chunk, DataReport()) for chunk in self.data.source.table.chunks()]
        )
        return leaves[self.data.indices["train"]]

    @property
    def _held_out_split(self) -> Literal["test", "val"] | None:
        splits: tuple[Literal["test", "val"], ...] = ("test", "val")
        return next((each for each in splits if self.data is not None and len(self.data.indices[each])), None)

    @cached_property
    def _held_out(self) -> tuple[Raw, NDArray[Any]] | None:
        if self._given or self.data is None or not self._held_out_split:
            return self._given
        return self.data.raw(self._held_out_split)

    @cached_property
    def _predictions(self) -> NDArray[Any]:
        assert self.answers
        return self.schema.target.predict(self.answers[0])


def _labelled_rows(X: Any, y: Any) -> tuple[Raw, NDArray[Any]]:
    rows, labels = as_raw(X), as_labels(y)
    if len(rows) != len(labels) or len(rows) < 2:
        raise ValueError(
            f"held_out needs 2 rows or more, and a label for each, not {len(rows)} and {len(labels)}."
        )
    return rows, labels


def training_data(
    checkpoint: Checkpoint, moved_to: str | os.PathLike[str] | None = None
) -> TabularDataModule:
    """The data of a checkpoint's fit, set up. Raises ValueError if it cannot be had as it was."""
    options = checkpoint.data_options
    if checkpoint.data_name is None or (
        "path" in options and not (options["path"] or options.get("openml_id"))
    ):
        raise ValueError("The model was trained on rows in memory, which a checkpoint does not keep.")
    data = checkpoint.datamodule()
    if isinstance(data, TableDataModule) and data.path is not None:
        data.path = Path(moved_to or data.path).expanduser()
        if not checkpoint.was_trained_on(data.path):
            raise ValueError(
                f"The training file {data.path} has gone or changed; name a copy with --data.path."
            )
    data.setup()
    return data
