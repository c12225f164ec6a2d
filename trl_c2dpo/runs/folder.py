"""An output folder, which belongs to one run. What another run left there is never resumed, replaced or deleted."""

import contextlib
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from safetensors import SafetensorError

from ..errors import InputError, RunError
from ..system import ranks
from ..system.adapter_base import BASE_FILE
from ..system.files import locked, write_json
from . import checkpoints
from .identity import Identity, differences, recorded_identity
from .resolved_config import CONFIG_FILE

logger = logging.getLogger(__name__)

FINISHED_FILE = "train_results.json"  # a command writes it last
RESULTS = (FINISHED_FILE, "trainer_state.json", "displacement.json", "report.html", "reward_check.json")
MODEL_FILES = ("config.json", "model*.safetensors*", "adapter_config.json", "adapter_model.safetensors", BASE_FILE)
EARLIER = "earlier-"


@dataclass
class RunFolder:
    """Every rank calls each method. Those ranks for which `writes` is true do the work."""

    path: Path
    identity: Identity
    writes: bool

    def claim(self, checkpoint: Path | None, sources: list[Path], keeps_config: bool) -> None:
        """Make way for a run that starts anew or from `checkpoint`, by moving what is in its way to `earlier-N/`.

        `sources` are the folders that its model was loaded from.
        """

        def make_way() -> None:
            paths, needed = self._in_the_way(checkpoint, keeps_config), [source.resolve() for source in sources]
            if inside := [path for path in paths if path.resolve() in needed]:
                raise InputError(
                    f"The model {inside[0]} lies in `output_dir`, among the files of an earlier run. To go on with "
                    "that run, pass `resume_from_checkpoint`. To start a new one, choose another `output_dir`."
                )
            if not self.holds(checkpoint) and self.path.resolve() not in needed:  # it would pass for this run's
                paths += [path for pattern in MODEL_FILES for path in self.path.glob(pattern)]
            self._set_aside(paths)

        self.on_writers(make_way)

    def holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and checkpoint.parent.resolve() == self.path.resolve()

    @contextlib.contextmanager
    def writing_checkpoint(self, step: int) -> Iterator[dict[str, object]]:
        """Surround a save. The yielded record is written last, with every file's size, once all ranks are done."""
        folder = self.checkpoint(step)

        def begin() -> None:
            if folder.exists():
                _delete(folder)
            folder.mkdir(parents=True)
            (folder / checkpoints.STARTED).touch()

        def finish() -> None:
            files = (path for path in folder.rglob("*") if path.is_file() and path.name != checkpoints.STARTED)
            sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in files}
            write_json(folder / checkpoints.RECORD, {**record, "files": sizes}, checkpoints.VERSION)
            (folder / checkpoints.STARTED).unlink(missing_ok=True)

        record: dict[str, object] = {"run": self.identity}
        with saving_to(folder):
            self.on_writers(begin)
            yield record
            ranks.gather(None)
            self.on_writers(finish)

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"

    def rotate(self, limit: int | None, kept_steps: set[int | None]) -> None:
        """Delete this run's oldest checkpoints until `limit` are left, but none of `kept_steps`."""

        def delete_oldest() -> None:
            own = [folder for folder in checkpoints.find_all(self.path) if self._owns(folder)]
            spare = [folder for folder in own if checkpoints.step_of(folder) not in kept_steps]
            for folder in spare[: max(len(own) - limit, 0) if limit else 0]:
                _delete(folder)

        if limit and limit > 0:
            self.on_writers(delete_oldest)

    def on_writers(self, work: Callable[[], object]) -> None:
        ranks.on_writers(self.writes, work)

    def _owns(self, checkpoint: Path) -> bool:
        with contextlib.suppress(ValueError):  # a damaged record, or one of a newer release
            recorded = recorded_identity(checkpoint)
            return recorded is not None and not differences(recorded, self.identity)
        return False

    def _in_the_way(self, checkpoint: Path | None, keeps_config: bool) -> list[Path]:
        for folder in filter(checkpoints.is_abandoned, checkpoints.find_all(self.path)):
            _delete(folder)
        found = checkpoints.find_all(self.path)
        if checkpoint and self.holds(checkpoint):
            later = [folder for folder in found if checkpoints.step_of(folder) > checkpoints.step_of(checkpoint)]
            return [folder for folder in later if not self._owns(folder)]
        found += [self.path / name for name in RESULTS if (self.path / name).exists()]
        found += self.path.glob("tracked_samples")
        if found or (self.path / "fdpo/decisions").exists():
            found += [*self.path.glob("fdpo"), *self.path.glob("skipped_*.jsonl"), *self._evaluations()]
            found += self.path.glob("trained_prompts.json")
        return found + list(self.path.glob(CONFIG_FILE)) if found or not keeps_config else found

    def _evaluations(self) -> Iterator[Path]:
        """Those of a model in this folder. The report would show them as the new run's."""
        for path in (path for depth in range(4) for path in self.path.glob("*/" * depth + "results.json")):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                is_of_this_folder = Path(json.loads(path.read_bytes())["model"]).is_relative_to(self.path.resolve())
                if is_of_this_folder and not path.relative_to(self.path).parts[0].startswith((EARLIER, "checkpoint-")):
                    yield path if path.parent == self.path else path.parent

    def _set_aside(self, paths: list[Path]) -> None:
        if paths:
            target = next(folder for n in count(1) if not (folder := self.path / f"{EARLIER}{n}").exists())
            for path in filter(Path.exists, paths):
                (new := target / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
                path.rename(new)
            logger.warning("%s held the files of an earlier run. They are now in %s.", self.path, target)


def is_in_use(output_dir: Path) -> bool:
    """Whether a run has left anything there that it would be a pity to lose."""
    return bool(checkpoints.find_all(output_dir)) or any((output_dir / name).exists() for name in RESULTS)


@contextlib.contextmanager
def sole_run(output_dir: Path) -> Iterator[None]:
    """Hold `output_dir` against other processes."""
    if_busy = f"Another run is writing to {output_dir}. Wait, or choose another `output_dir`."
    with contextlib.ExitStack() as stack:
        ranks.on_main(lambda: stack.enter_context(locked(output_dir / "_run.lock", if_busy)))
        yield


@contextlib.contextmanager
def saving_to(folder: Path) -> Iterator[None]:
    """Explain a failed save. On a full disk, torch speaks of an unexpected position in a file."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        free = shutil.disk_usage(folder.parent).free / 1e9
        raise RunError(
            f"Could not save {folder}, on a disk with {free:.1f} GB free: {error}\nEarlier checkpoints are "
            "untouched, so the run can be resumed."
        ) from error


def _delete(checkpoint: Path) -> None:
    """The mark goes last, so that a kill leaves nothing that passes for a checkpoint of stock TRL."""
    mark = checkpoint / checkpoints.STARTED
    mark.touch()
    for path in set(checkpoint.iterdir()) - {mark}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.rmtree(checkpoint, ignore_errors=True)
