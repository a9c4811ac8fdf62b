"""All that there is to see of a trained model: as text, as pictures, or as one HTML file."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from zoo.callbacks import Change
from zoo.checkpoints import Checkpoint
from zoo.datamodules import DataReport, Raw, TableDataModule, TabularDataModule
from zoo.inspection import wording
from zoo.inspection.explanations.importances import feature_importances
from zoo.inspection.rules import rules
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


class Overview:
    """A model beside the data that it was trained on. `str()` gives what `zoo show` prints.

    It raises no `DataWarning`, since the fit has reported on these rows.

    Args:
        model: Any of the zoo's models, trained.
        data: The DataModule of the fit. Without it there are no row counts and no scores.
        history: The callbacks' changes, to list, and to mark in the picture of the growth.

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
        self, model: TabularModule, data: TabularDataModule | None = None, history: Sequence[Change] = ()
    ) -> None:
        self.model, self.data, self.history = model, data, history
        self.schema = schema_of(model)
        self.tree: HardTree | None = model.to_hard_tree() if isinstance(model, SoftDecisionTree) else None
        self._why_no_data = "No data was given."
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
            overview = cls(model, training_data(checkpoint, data_path), history)
        except (ValueError, OSError) as error:
            overview = cls(model, None, history)
            overview._why_no_data = f"{error}"
        overview._inputs += [data_path, *checkpoint.files]
        return overview

    @property
    def title(self) -> str:
        size = wording.counted(self.model.size, self.model.size_unit)
        return f"{type(self.model).__name__} with {size}, predicting {wording.name(self.schema.target.name)}"

    @property
    def notes(self) -> list[str]:
        """What is lacking, and why."""
        if self.data is None:
            reason = wording.one_line(self._why_no_data)
            return [f"Row counts and scores are lacking, and importances rest on made-up rows. {reason}"]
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
        name = "train" if split == "train" else self._held_out_split
        if self.data is None or name is None:
            return None
        rows = np.sort(np.random.default_rng(0).permutation(self.data.indices[name])[:_SAMPLE_ROWS])
        return self.data.source.table.take(rows), self.data.source.labels[rows]

    @cached_property
    def importances(self) -> dict[str, float]:
        """The columns that matter, the most important first."""
        sample = self.sample("train")
        shares = feature_importances(self.model, sample and sample[0], DataReport())
        return {name: shares[name] for name in sorted(shares, key=lambda name: -shares[name]) if shares[name]}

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
        unit = "test rows" if self._held_out_split == "test" else "validation rows"
        return wording.counted(len(self._predictions), unit)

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
        scores = ", ".join(f"{name} {value:.3f}" for name, value in self.scores.items())
        listed = [f"  {share:6.1%}  {wording.name(name)}" for name, share in self.importances.items()]
        if rest := [*self.importances.values()][_LISTED_COLUMNS:]:
            listed[_LISTED_COLUMNS:] = [f"  {sum(rest):6.1%}  {wording.counted(len(rest), 'others')}"]
        sections = [
            self.title,
            self.description(),
            *([f"On {self.scored_on}: {scores}"] if scores else []),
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
            return charts.regions(self.model, columns or [*dict.fromkeys(names)][:2], self.sample("train"))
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

    def _html(self, columns: Sequence[str] | None) -> str:
        from zoo.inspection.plots import html_page as html

        sections = {}
        if self.scores:
            sections[f"Scores on {self.scored_on}"] = html.numbers(self.scores)
        if self.tree:
            sections["Tree"] = html.image(self.figure("tree"), "The tree as a diagram")
        sections["Rules" if self.tree else "Structure"] = html.text(self.description())
        sections["Importance by column"] = html.bars(self.importances)
        if self.confusion is not None:
            sections["Confusion matrix"] = html.confusion(self.confusion, self.schema.target.classes or [])
        if self.model.curve:
            sections["Growth"] = html.image(self.figure("history"), "Loss and size by epoch")
        if self.history:
            sections["Changes"] = html.text("\n".join(self.changes()))
        if columns or len(self.schema.encoder.columns) > 1:
            regions = self.figure("regions", columns)
            sections["Decision regions"] = html.image(regions, "The answer over two columns")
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
        return self.data.raw(self._held_out_split) if self.data is not None and self._held_out_split else None

    @cached_property
    def _predictions(self) -> NDArray[Any]:
        assert self._held_out
        return self.model.decode(
            self.model.outputs_for_raw(self._held_out[0], self.schema.encoder, DataReport())
        )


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
