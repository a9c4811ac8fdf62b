"""All that there is to see of a trained model: as text, as pictures, or as one HTML file."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from zoo.callbacks import Change
from zoo.callbacks.options import one_of
from zoo.checkpoints import Checkpoint
from zoo.checkpoints.reading import FILE_OPTIONS
from zoo.datamodules import DataReport, TabularDataModule, sampled, take
from zoo.inspection import wording
from zoo.inspection.explanations.effects import Effect, effect
from zoo.inspection.explanations.importances import feature_importances
from zoo.inspection.fitted import Fitted, module_of
from zoo.inspection.rules import rules
from zoo.inspection.scorecard import Labelled, Scorecard
from zoo.inspection.structure import structure
from zoo.models.base import TabularModule, schema_of
from zoo.models.scoring.importances import made_up_values
from zoo.models.scoring.scoreboard import own_weights
from zoo.models.soft_tree import SoftDecisionTree
from zoo.output import counted, printable, spare_inputs, write_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Picture = Literal["tree", "history", "regions"]

_SAMPLE_ROWS = 2048  # enough for importances and pictures, and quick on a table of any size
_LISTED_COLUMNS, _COLUMNS_WITH_EFFECTS = 20, 6  # what fits on a screen


class Overview:
    """A model beside the data that it was trained on. `str()` gives what `zoo show` prints.

    It raises no `DataWarning`, since the fit has reported on these rows.

    Args:
        model: Any of the zoo's models or estimators, trained.
        data: The DataModule of the fit. Without it there are no row counts.
        history: The callbacks' changes, to list, and to mark in the picture of the growth. An estimator has its own.
        held_out: `(X, y)` or `(X, y, sample_weight)` to score on, in place of the DataModule's test rows.

    Attributes:
        tree: A soft tree's hard form, or None for another model.
        inputs: The files that the model and its rows were read from, which no output may replace.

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
        held_out: tuple[Any, ...] | None = None,
    ) -> None:
        if not isinstance(data, TabularDataModule | None):
            raise TypeError(
                f"data is a DataModule, not a {type(data).__name__}. Give rows as held_out=(X, y)."
            )
        self.model, self.data, self.history = module_of(model), data, history
        # The importances and data summary that an estimator recorded in its fit. They are used if there is no `data`.
        self._noted_shares: list[float] = []
        self._noted_summary = ""
        if not isinstance(model, TabularModule):
            self.history, self._noted_summary = history or model.history_, model.data_summary_
            self._noted_shares = model.feature_importances_.tolist()
        self._given = None if held_out is None else Labelled.checked(*held_out)
        self.schema = schema_of(self.model)
        self.tree = self.model.to_hard_tree() if isinstance(self.model, SoftDecisionTree) else None
        self._why_no_data = "No data was given: name some rows as held_out=(X, y)."
        self.inputs: list[object] = [getattr(data, name, None) for name in FILE_OPTIONS]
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
            data = checkpoint.checked_datamodule(data_path)
            if schema := model.schema:  # an older one lacks the class shares, which tell the rare class
                y = schema.target.encode(data.source.labels[data.indices["train"]])
                model.schema = replace(schema, target=schema.target.with_base_rate(y))
            overview = cls(model, data, history)
        except (ValueError, OSError) as error:
            overview = cls(model, None, history)
            overview._why_no_data = str(error)
        overview._noted_shares, overview._noted_summary = checkpoint.findings
        overview.inputs += [data_path, *checkpoint.files]
        return overview

    @property
    def title(self) -> str:
        size = counted(self.model.size, self.model.size_unit)
        return f"{type(self.model).__name__} with {size}, predicting {wording.name(self.schema.target.name)}"

    @property
    def notes(self) -> list[str]:
        """What is lacking, and why."""
        if self.data is None and self._given is None:
            guessed = "effects" if self._noted_shares else "importances and effects"
            reason = printable(self._why_no_data)
            return [f"Row counts and scores are lacking, and {guessed} rest on made-up rows. {reason}"]
        return [] if self.scorecard else ["Scores are lacking: no rows were held out."]

    @cached_property
    def tallies(self) -> NDArray[np.intp] | None:
        """The training rows of each class in each of the hard tree's leaves; (leaves, 1) for regression."""
        return self._tally(None)

    @cached_property
    def weights(self) -> NDArray[np.float64] | None:
        """The same rows' summed weights, if training weighted its rows or classes."""
        weight = None if self.data is None else self.data.train_rows.weight
        return None if weight is None else self._tally(weight.numpy())

    def sample(self, split: Literal["train", "held out"]) -> Labelled | None:
        """A random sample of the training rows or of the held-out rows, or None if there are none."""
        name = "train" if split == "train" else self._held_out_split
        if split == "held out" and self._given:
            at = sampled(len(self._given.labels), _SAMPLE_ROWS)
            rows, (_, labels, weights) = take(self._given.rows, at), self._given
        elif self.data is not None and name is not None:
            source, positions = self.data.source, self.data.indices[name]
            at = np.sort(positions[sampled(len(positions), _SAMPLE_ROWS)])
            rows, labels, weights = source.table.take(at), source.labels, source.weights
        else:
            return None
        return Labelled(rows, labels[at], None if weights is None else weights[at])

    @cached_property
    def _some_rows(self) -> Labelled | None:
        return self.sample("train") or self.sample("held out")

    @cached_property
    def importances(self) -> dict[str, float]:
        """The columns that matter, the most important first."""
        if self.data is None and self._noted_shares:
            shares = dict(zip(self.schema.encoder.input_names, self._noted_shares, strict=True))
        else:
            rows, _, weights = self._some_rows or (None, None, None)
            shares = feature_importances(self.model, rows, DataReport(), weights)
        return {name: shares[name] for name in sorted(shares, key=lambda name: -shares[name]) if shares[name]}

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """In which direction each of the most important columns moves the answer. Text has no direction."""
        encoder, sample = self.schema.encoder, self._some_rows
        values = (
            encoder.values(sample.rows, DataReport()) if sample else made_up_values(encoder, _SAMPLE_ROWS)
        )
        weights = sample.weights if sample else None
        return {
            name: effect(self.model, values, name, weights)
            for name in [*self.importances][:_COLUMNS_WITH_EFFECTS]
            if name not in encoder.texts
        }

    @cached_property
    def scorecard(self) -> Scorecard | None:
        """How the model does on the held-out rows, if there are any."""
        if self._given:
            return Scorecard(self.model, self.tree, self._given, "held-out", self.data)
        if self.data is None or not (split := self._held_out_split):
            return None
        rows = Labelled(*self.data.raw(split), own_weights(self.data, split))
        return Scorecard(self.model, self.tree, rows, "test" if split == "test" else "validation", self.data)

    @property
    def scores(self) -> dict[str, float]:
        """On the held-out rows: accuracy or R², and for a soft tree its hard form's, and their agreement."""
        return self.scorecard.main_scores if self.scorecard else {}

    @property
    def data_summary(self) -> list[str]:
        """What the fit made of its rows and columns."""
        lines = self.data.summary() if self.data is not None else self._noted_summary.splitlines()
        return [*map(printable, lines)]

    def description(self) -> str:
        """A soft tree's rules, or another model's structure."""
        return rules(self.tree, self.tallies, self.weights) if self.tree else "\n".join(structure(self.model))

    def changes(self) -> list[str]:
        """Each change of the architecture, with its reason."""
        return [printable(str(change)) for change in self.history]

    def __str__(self) -> str:
        listed = [
            f"  {share:6.1%}  {wording.name(name)}"
            + (f": {self.effects[name]}" if name in self.effects else "")
            for name, share in self.importances.items()
        ]
        if rest := [*self.importances.values()][_LISTED_COLUMNS:]:
            listed[_LISTED_COLUMNS:] = [f"  {sum(rest):6.1%}  {counted(len(rest), 'others')}"]
        sections = [
            self.title,
            self.description(),
            *([str(self.scorecard)] if self.scorecard else []),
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
            names = [*self.importances, *self.schema.encoder.places]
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

        spare_inputs(path, self.inputs)
        suffix = one_of("The file's suffix", Path(path).suffix.lower(), (".html", ".png", ".svg", ".txt"))
        if suffix in (".png", ".svg"):
            write_file(path, render(self.figure(picture, columns), suffix[1:]))
        elif picture:
            raise ValueError(f"One picture goes in a .png or .svg file, not in {Path(path).name}.")
        else:
            write_file(path, self._html(columns) if suffix == ".html" else f"{self}\n")

    def _html(self, columns: Sequence[str] | None) -> str:
        from zoo.inspection.plots import html_page as html

        card = self.scorecard
        sections = html.score_sections(card) if card else {}
        sections["What matters"] = html.importances(self.importances, self.effects)
        sections |= html.fit_sections(card) if card else {}
        if self.model.curve:
            changes = html.folded(counted(len(self.history), "changes"), self.changes(), always=True)
            sections["Growth"] = html.image(self.figure("history"), "Loss and size by epoch") + changes
        lines = self.description().split("\n")
        description = html.folded(counted(len(lines), "lines"), lines)
        if self.tree:
            sections["Tree"] = html.image(self.figure("tree"), "The tree as a diagram", scrolls=True)
            description += html.note(card.headline) if card else ""
        sections["Rules" if self.tree else "Structure"] = description
        if columns or len(self.schema.encoder.places) > 1:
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
        leaves = [self.tree.apply(chunk, DataReport()) for chunk in self.data.source.table.chunks()]
        return np.concatenate(leaves)[self.data.indices["train"]]

    @property
    def _held_out_split(self) -> Literal["test", "val"] | None:
        splits: tuple[Literal["test", "val"], ...] = ("test", "val")
        return next((each for each in splits if self.data is not None and len(self.data.indices[each])), None)
