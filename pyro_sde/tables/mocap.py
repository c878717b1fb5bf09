"""Read motion capture in Acclaim's ASF and AMC formats, as the CMU database keeps it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import numpy as np

from pyro_sde import limits
from pyro_sde.series import TimeSeries

File = str | PathLike[str]
_INCH = 0.0254  # metres


def _lines(path: File) -> Iterator[tuple[int, list[str]]]:
    limits.TEXT.check(Path(path).stat().st_size, f"{path} holds", "Is it the right file?")
    # Only comments and names can hold anything but ASCII.
    for number, line in enumerate(Path(path).read_text("utf-8-sig", "replace").splitlines(), 1):
        if words := line.partition("#")[0].lower().split():
            yield number, words


def _rotation(axes: str, angles: np.ndarray) -> np.ndarray:
    """``[..., 3, 3]``: about each of the fixed ``axes`` in turn, by ``angles`` ``[..., axis]``."""
    total = np.eye(3)
    for axis, angle in zip(axes, np.moveaxis(angles, -1, 0), strict=True):
        cross = np.cross(np.eye(3), np.eye(3)["xyz".index(axis)])
        sin, cos = np.sin(angle)[..., None, None], np.cos(angle)[..., None, None]
        total = (np.eye(3) + sin * cross + (1 - cos) * cross @ cross) @ total
    return total


@dataclass
class _Bone:
    offset: np.ndarray  # in metres: from its parent's end to its own, at rest
    frame: np.ndarray  # in which it turns
    freedoms: list[str]
    children: list[str] = field(default_factory=list)


class Skeleton:
    """The bones of an ASF file.

    Attributes:
        joints: The root, and then the far end of each bone in the file's order.
        parents: The position of each joint's parent, and -1 for the root.
    """

    def __init__(self, path: File) -> None:
        sections: dict[str, list[list[str]]] = {}
        rows: list[list[str]] = []
        for _, words in _lines(path):
            if words[0].startswith(":"):
                rows = sections[words[0][1:]] = []
            else:
                rows.append(words)
        try:
            self._read(sections)
        except (LookupError, ValueError) as error:
            raise ValueError(
                f"{path} is not a whole ASF skeleton, with units, root, bonedata and hierarchy: "
                f"{error} is missing or wrong. Use the subject's .asf file, unchanged."
            ) from error

    def _read(self, sections: dict[str, list[list[str]]]) -> None:
        units, root = ({key: rest for key, *rest in sections[x]} for x in ("units", "root"))
        self._metres = _INCH / float(units["length"][0])
        self._radians = {"deg": np.pi / 180, "rad": 1.0}[units["angle"][0]]

        def frame(angles: list[str], order: str) -> np.ndarray:
            by_axis = dict(zip("xyz", map(float, angles), strict=True))
            return _rotation(order, self._radians * np.array([by_axis[axis] for axis in order]))

        offset = self._metres * np.array(root["position"], float).reshape(3)
        self._bones = {
            "root": _Bone(offset, frame(root["orientation"], root["axis"][0]), root["order"])
        }
        bone: dict[str, list[str]] = {}
        for key, *rest in sections["bonedata"]:
            bone[key] = rest
            if key == "end":
                direction, axis = np.array(bone["direction"], float).reshape(3), bone["axis"]
                offset = self._metres * float(bone["length"][0]) * direction
                self._bones[bone["name"][0]] = _Bone(
                    offset, frame(axis[:3], axis[3]), bone.get("dof", [])
                )
                bone = {}
        for freedom in (x for bone in self._bones.values() for x in bone.freedoms):
            if not re.fullmatch("[rt][xyz]", freedom):
                raise ValueError(f"the freedom {freedom!r}")
        self.joints, parents = tuple(self._bones), {"root": -1}
        for parent, *children in sections["hierarchy"]:
            for child in children:
                if child in parents or child not in self._bones:
                    raise ValueError(f"the place of {child!r}")
                self._bones[parent].children.append(child)
                parents[child] = self.joints.index(parent)
        self.parents = tuple(parents[name] for name in self.joints)
        self._order = ["root"]
        for name in self._order:
            self._order += self._bones[name].children
        if len(self._order) < len(self.joints):
            raise ValueError("a bone's link to the root")

    def positions(self, path: File) -> np.ndarray:
        """``[frame, joint, 3]`` in metres, from an AMC file; NaN for any frames that it skips."""
        numbers, motion, radians = self._motion(path)
        found = np.full((numbers[-1] - numbers[0] + 1, len(self.joints), 3), np.nan)
        ends, turns = {-1: np.zeros((len(numbers), 3))}, {-1: np.eye(3)}
        for name in self._order:
            i, bone, values = self.joints.index(name), self._bones[name], motion[name]
            spins = [j for j, x in enumerate(bone.freedoms) if x[0] == "r"]
            own = _rotation("".join(bone.freedoms[j][1] for j in spins), radians * values[:, spins])
            turns[i] = turns[self.parents[i]] @ bone.frame @ own @ bone.frame.T
            ends[i] = ends[self.parents[i]] + (turns[i] @ bone.offset if i else bone.offset)
            for j, freedom in enumerate(bone.freedoms):
                if j not in spins:
                    if i:
                        raise ValueError(f"The bone {name!r} can only turn, not move by {freedom}.")
                    ends[i][:, "xyz".index(freedom[1])] += self._metres * values[:, j]
            found[numbers - numbers[0], i] = ends[i]
        return found

    def _motion(self, path: File) -> tuple[np.ndarray, dict[str, np.ndarray], float]:
        """The frames' numbers, each bone's values ``[frame, freedom]``, and their angular unit."""
        frames: dict[int, dict[str, list[float]]] = {}
        radians, latest = self._radians, -1
        for line, (name, *rest) in _lines(path):
            try:
                if name.startswith(":"):
                    radians = {":degrees": np.pi / 180, ":radians": 1.0}.get(name, radians)
                elif not rest and name not in self._bones:
                    if latest >= (latest := int(name)):
                        raise ValueError
                    frames[latest] = {}
                else:
                    frames[latest][name] = values = [float(x) for x in rest]
                    if (
                        len(values) != len(self._bones[name].freedoms)
                        or not np.isfinite(values).all()
                    ):
                        raise ValueError
            except (KeyError, ValueError):
                raise ValueError(
                    f"{path}, line {line}: expected a higher frame number, or a bone of this "
                    f"skeleton with a number for each freedom, not {name[:40]!r}. Check that the "
                    "file is a whole AMC motion of this subject."
                ) from None
        moving = {name for name, bone in self._bones.items() if bone.freedoms}
        for number, given in (frames or {1: {}}).items():
            if lacking := sorted(moving - set(given)):
                raise ValueError(
                    f"{path}: frame {number} lacks {lacking[0]!r}. Is the file cut short?"
                )
        motion = {
            name: np.array([x.get(name, []) for x in frames.values()]) for name in self.joints
        }
        limits.FRAMES.check(latest, f"{path} counts up to", "Check its frame numbers.")
        return np.array(list(frames)), motion, radians


def read_mocap(skeleton: File, motions: Sequence[File], rate: float = 120.0) -> TimeSeries:
    """A series for each AMC file, with the world coordinates of each joint in metres.

    Args:
        skeleton: The subject's ASF file.
        motions: Its AMC files.
        rate: Frames in a second. The files do not say; most of CMU's have 120, and some 60.
    """
    bones, files = Skeleton(skeleton), [motions] if isinstance(motions, str | PathLike) else motions
    values = [x.reshape(len(x), -1) for x in map(bones.positions, files)]
    return TimeSeries(
        [np.arange(len(x)) / rate for x in values],
        values,
        channels=[f"{joint}.{axis}" for joint in bones.joints for axis in "xyz"],
        ids=[Path(file).stem for file in files],
    )
