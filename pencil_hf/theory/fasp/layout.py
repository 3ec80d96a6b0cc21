"""Gives a circuit's units their places: a layer for each that is needed, and a dimension for each that is read."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

import torch

from .circuit import Circuit, Form, Position, Store, Unit


class Layout:
    """The units that the embedding and each sublayer compute, and the matrices that read and write the stream."""

    def __init__(self, circuit: Circuit) -> None:
        self._dimensions: dict[Unit, int] = {}
        self._needed: set[Unit] = set()
        self.names: list[str] = []
        self._uses: Counter[str] = Counter()
        for unit in circuit.units:
            if isinstance(unit, Store) and unit.name:
                self._place([unit], owner=unit.name.partition("[")[0])
        self._place([unit for form in circuit.scores for unit in form.weights], owner="scores")

        needed = [unit for unit in circuit.units if unit in self._needed]
        self.embedded = [unit for unit in needed if unit.stage == 0]
        self.sublayers = _schedule([unit for unit in needed if unit.stage > 0])
        self._contents = [Form({unit: 1}).expanded for unit in self._dimensions]

    def _place(self, units: Iterable[Unit], owner: str) -> None:
        """Gives dimensions to `units` and to all that their layers read. One without a name is called after `owner`."""
        pending = list(units)
        while pending:
            if (unit := pending.pop()) in self._dimensions:
                continue
            self._dimensions[unit] = len(self.names)
            self.names.append(self._name(unit, owner))
            for source in Form({unit: 1}).expanded.weights:
                if source not in self._needed:
                    self._needed.add(source)
                    pending.extend(read for form in source.reads for read in form.weights)

    def _name(self, unit: Unit, owner: str) -> str:
        given = "length" if isinstance(unit, Position) else unit.name if isinstance(unit, Store) else None
        stem = given or f"{owner}."
        self._uses[stem] += 1
        if given is None:
            return f"{stem}{self._uses[stem]}"
        return given if self._uses[stem] == 1 else f"{given}#{self._uses[stem]}"

    def reading(self, forms: list[Form]) -> tuple[torch.Tensor, torch.Tensor]:
        """The weight `[forms, width]` and the bias that compute `forms` from the residual stream."""
        return _matrix(forms, self._dimensions), _constants(forms)

    def writing(self, units: list[Unit | None]) -> torch.Tensor:
        """The weight `[width, units]` that adds each unit to the dimensions that hold it. `None` is an unused place."""
        places = {unit: place for place, unit in enumerate(units) if unit is not None}
        return _matrix(self._contents, places, len(units))

    def constants(self) -> torch.Tensor:
        """What each dimension holds before anything is added to it."""
        return _constants(self._contents)


def _schedule(units: list[Unit]) -> list[list[Unit]]:
    """Each unit as early as it can be, except that a whole sublayer waits for the next of its type if nothing minds."""
    sublayers: list[list[Unit]] = []
    for _, group in groupby(sorted(units, key=attrgetter("stage")), attrgetter("stage")):
        sublayers.append(latest := list(group))
        same_type = [index for index, earlier in enumerate(sublayers[:-1]) if type(earlier[0]) is type(latest[0])]
        if same_type:
            reads = (form for later in sublayers[same_type[-1] + 1 :] for unit in later for form in unit.reads)
            if {source for form in reads for source in form.expanded.weights}.isdisjoint(sublayers[same_type[-1]]):
                latest += sublayers.pop(same_type[-1])
    return sublayers


def _matrix(forms: list[Form], columns: dict[Unit, int], size: int | None = None) -> torch.Tensor:
    matrix = torch.zeros(len(forms), len(columns) if size is None else size, dtype=torch.float64)
    entries = matrix.numpy()
    for row, form in enumerate(forms):
        for unit, weight in form.weights.items():
            if unit in columns:
                entries[row, columns[unit]] = weight
    return matrix


def _constants(forms: list[Form]) -> torch.Tensor:
    return torch.tensor([float(form.constant) for form in forms], dtype=torch.float64)
