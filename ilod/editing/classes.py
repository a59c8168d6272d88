"""Which of a model's classes become which, and what that does to its history and thresholds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from ..errors import InputError
from ..utils.class_names import class_key

__all__ = ["ClassEdit"]


@dataclass(frozen=True)
class ClassEdit:
    """A change to a model's classes. Those that remain keep their order.

    Attributes:
        before: the model's class names.
        after: the class names that it will have.
        groups: for each of `after`, the indices in `before` that it is made of.
    """

    before: list[str]
    after: list[str]
    groups: list[list[int]]

    @classmethod
    def of(
        cls,
        class_names: Sequence[str],
        remove: Sequence[str],
        merge: Mapping[str, Sequence[str]],
        rename: Mapping[str, str],
    ) -> Self:
        """Check a user's edits. They apply all at once, so each names the classes as they are now.

        Args:
            class_names: the model's classes, which are matched as datasets' are.
            remove: the classes to take out.
            merge: the classes to join, by the name of the result. It takes the first one's place.
            rename: new names by present ones.
        """
        index_of = {class_key(name): index for index, name in enumerate(class_names)}
        targets: dict[int, str | None] = {}

        def claim(names: Iterable[str], option: str, target: str | None) -> list[int]:
            indices = []
            for name in names:
                if (index := index_of.get(class_key(name))) is None:
                    raise InputError(
                        f"{option}: the model has no class {name!r}. It has {list(class_names)}."
                    )
                if index in targets:
                    raise InputError(f"{option}: {name!r} is named twice. Edit a class only once.")
                if target is not None and not target.strip():
                    raise InputError(f"{option}: the new name of {name!r} is empty.")
                targets[index] = target and target.strip()
                indices.append(index)
            return sorted(indices)

        claim(remove, "--remove", None)
        groups = [claim(names, "--merge", target) for target, names in merge.items()]
        if alone := [target for target, names in merge.items() if len(names) < 2]:
            raise InputError(f"--merge: name every class that becomes {alone[0]!r}, as in a,b=c.")
        groups += [claim([name], "--rename", target) for name, target in rename.items()]
        groups = sorted([*groups, *([i] for i in index_of.values() if i not in targets)])
        if not groups:
            raise InputError("--remove: the model must keep at least one class.")
        after = [targets.get(group[0]) or class_names[group[0]] for group in groups]
        keys = list(map(class_key, after))
        if repeated := [name for name in after if keys.count(class_key(name)) > 1]:
            raise InputError(
                f"Two classes would be called {repeated[0]!r}. To join them, list both in --merge."
            )
        return cls(list(class_names), after, groups)

    @property
    def new_indices(self) -> list[int | None]:
        """The index that each class of `before` moves to, or None if it is removed."""
        moves = {old: new for new, group in enumerate(self.groups) for old in group}
        return [moves.get(index) for index in range(len(self.before))]

    @property
    def changes_weights(self) -> bool:
        """Whether any class is removed or merged, and not just renamed."""
        return len(self.after) < len(self.before)

    @property
    def kept(self) -> dict[str, str]:
        """The new name of each class that is neither removed nor merged, by its present one."""
        pairs = zip(self.groups, self.after, strict=True)
        return {self.before[group[0]]: name for group, name in pairs if len(group) == 1}

    def summary(self) -> dict[str, Any]:
        """Describe the edit as a step's "edits" list it."""
        moves = zip(self.before, self.new_indices, strict=True)
        pairs = zip(self.after, self.groups, strict=True)
        return {
            "removed": [name for name, index in moves if index is None],
            "merged": {name: [self.before[i] for i in x] for name, x in pairs if len(x) > 1},
            "renamed": {old: new for old, new in self.kept.items() if old != new},
        }

    def steps(self, steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return a history whose steps have the edited classes, and whose last lists the edit.

        A merged class belongs to the step of its earliest member.
        """
        edited, start = [], 0
        for step in steps:
            own = range(start, start := start + len(step["new_classes"]))
            names = [name for name, x in zip(self.after, self.groups, strict=True) if x[0] in own]
            edited.append(step | {"new_classes": names})
        if self.after != self.before:
            edited[-1]["edits"] = [*edited[-1].get("edits", ()), self.summary()]
        return edited

    def thresholds(self, thresholds: Mapping[str, float]) -> dict[str, float]:
        """Return thresholds by the new names. A merged class takes the mean of its members'."""
        known = [
            [thresholds[x] for i in group if (x := self.before[i]) in thresholds]
            for group in self.groups
        ]
        return {name: fmean(own) for name, own in zip(self.after, known, strict=True) if own}
